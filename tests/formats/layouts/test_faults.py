"""Kinds of fault that other converters have shipped: each is avoided, refused or caught."""

import json
import re
from dataclasses import replace
from fnmatch import fnmatch

import pytest
import torch

import weighbridge
from tests.formats.tiny import WEIGHTS_ONLY, codes_of, convert, read_config, rewrite, stored_tensors
from weighbridge.contract.errors import CheckpointError, RequestError
from weighbridge.contract.report import RejectedError
from weighbridge.formats.targets import quantizing
from weighbridge_kernels import fp4

TARGETS = {
    "channel": {"format": "fp8"},
    "tensor": {"format": "fp8", "granularity": "tensor"},
    "block": {"format": "fp8", "granularity": "block"},
    "deepseek": {"format": "fp8", "layout": "deepseek"},
    "ue8m0": {"format": "fp8", "layout": "deepseek", "power_of_two_scales": True},
    "scale-weight": {"format": "fp8", "layout": "scale-weight"},
    "nvfp4": {"format": "nvfp4", "swizzled_scales": True},
    "modelopt": {"format": "nvfp4", "layout": "modelopt", "scale_search": False},
    "mxfp4": {"format": "mxfp4"},
}
every_target = pytest.mark.parametrize("target", TARGETS.values(), ids=list(TARGETS))
MLP = "model.layers.0.mlp"


def layers(tmp_path, **weights):
    tensors = {f"{MLP}.{name}.weight": weight.bfloat16() for name, weight in weights.items()}
    return rewrite(tmp_path / "source", tensors, {"model_type": "qwen3"})


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def rejection(source, target, output):
    with pytest.raises(RejectedError) as rejected:
        convert(source, target, output)
    assert not (output / "config.json").exists()
    return rejected.value.report.findings[0]


@every_target
def test_zeros_and_extremes_give_finite_codes_and_positive_scales(tmp_path, target):
    lone, wide = torch.zeros(256, 256), random(256, 256) * torch.logspace(-30, 30, 256)
    lone[0, 0] = 1
    source = layers(tmp_path, lone=lone, zeros=lone * 0, wide=wide, tiny=random(128, 128) * 1e-30)
    output = convert(source, target, tmp_path / "out", validation=WEIGHTS_ONLY | {"enforce": False})
    for name, tensor in stored_tensors(output).items():
        assert tensor.float().isfinite().all(), name
        assert "scale" not in name or tensor.dtype == torch.uint8 or (tensor.float() > 0).all(), (
            name
        )
    decoded = weighbridge.open_checkpoint(output).tensors
    assert not decoded[f"{MLP}.zeros.weight"].read().any()
    torch.testing.assert_close(
        torch.from_numpy(decoded[f"{MLP}.lone.weight"].read()), lone, rtol=0.01, atol=0
    )


@every_target
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_non_finite_weight_stops_the_job_and_leaves_nothing(tmp_path, target, value):
    weight = random(256, 256)
    weight[200, 77] = value
    with pytest.raises(CheckpointError, match=f"{MLP}.up_proj.weight holds NaN or Inf"):
        convert(
            layers(tmp_path, gate_proj=random(256, 256), up_proj=weight), target, tmp_path / "out"
        )
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file()]


@every_target
def test_many_bands_and_odd_sizes_give_one_result_on_any_thread_count(
    tmp_path, monkeypatch, target
):
    source = layers(tmp_path, tall=random(4801, 224), odd=random(3, 32))
    results = []
    for threads in "13":
        monkeypatch.setenv("WEIGHBRIDGE_THREADS", threads)
        result = weighbridge.convert(source, target, tmp_path / threads, validation=WEIGHTS_ONLY)
        assert {gate.verdict for gate in result.report.gates} <= {"pass", "warn"}
        results.append([f.sha256 for f in result.output.files if not f.name.endswith(".json")])
    assert results[0] == results[1]


@pytest.mark.parametrize("target", ["nvfp4", "mxfp4"])
def test_fp4_refuses_partial_blocks_before_writing(tmp_path, target):
    source = layers(tmp_path, down_proj=random(64, 200), up_proj=random(200, 64))
    with pytest.raises(RequestError, match=r"down_proj.weight has 200 columns.*'\*.down_proj'"):
        convert(source, target, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    convert(source, {"format": target, "skip": ["*.down_proj"]}, tmp_path / "out")


def test_a_nan_byte_among_block_scales_is_caught(tmp_path, monkeypatch):
    def quantize(*arguments, sound=fp4.quantize_nvfp4):
        codes, scales = sound(*arguments)
        codes[5, :8], scales.view("u1")[5, 0] = 0, 0x7F
        return codes, scales

    monkeypatch.setattr(fp4, "quantize_nvfp4", quantize)
    finding = rejection(layers(tmp_path, fc=random(64, 64)), "nvfp4", tmp_path / "out")
    assert f"{MLP}.fc.weight: a figure is not finite" in finding.message


@pytest.mark.parametrize("names", [("gate_proj", "up_proj"), ("w1", "w3"), ("to_k", "to_v")])
@pytest.mark.parametrize("target", ["nvfp4", TARGETS["modelopt"]])
def test_unequal_global_scales_are_caught_and_can_be_repaired(tmp_path, monkeypatch, names, target):
    source = layers(tmp_path, **{names[0]: random(64, 64), names[1]: random(64, 64) * 2})
    with monkeypatch.context() as patch:
        patch.setattr(quantizing, "fused_groups", lambda tensors: [[t] for t in tensors])
        assert "keep only one" in rejection(source, target, tmp_path / "out").message
        broken = convert(source, target, tmp_path / "broken", validation={"level": "none"})
    repaired = stored_tensors(convert(broken, target, tmp_path / "repaired"))
    assert len({float(tensor) for tensor in repaired.values() if tensor.numel() == 1}) == 1


def test_codes_beyond_gaudi_2_are_caught(tmp_path):
    target = {"format": "fp8", "hardware": "gaudi2", "weight_backoff": 1}
    output = convert(layers(tmp_path, fc=random(64, 64)), target, tmp_path / "out")
    tensors = stored_tensors(output)
    tensors[f"{MLP}.fc.weight"][3, 5] = 256
    damaged = rewrite(tmp_path / "damaged", tensors, read_config(output))
    findings = weighbridge.validate(damaged, validation=WEIGHTS_ONLY).findings
    [finding] = [each for each in findings if each.code == "code_out_of_range"]
    assert "fc.weight holds the code 256, and its hardware stops at 240" in finding.message


def test_wrong_swizzled_scales_are_caught(tmp_path):
    source = layers(tmp_path, fc=random(128, 64))
    output = convert(source, TARGETS["nvfp4"], tmp_path / "out")
    [tiles] = output.glob("*.swizzled")
    tiles.write_bytes(tiles.read_bytes()[:-8] + bytes(8))
    findings = weighbridge.validate(output, source, validation=WEIGHTS_ONLY).findings
    assert any("fc.weight_scale_swizzled does not hold" in each.message for each in findings)


def test_swizzled_scales_are_out_of_every_loader_s_way(saved, tmp_path):
    output = convert(saved("qwen3"), TARGETS["nvfp4"], tmp_path / "out")
    assert list(output.glob("*.swizzled"))
    assert not [name for name in stored_tensors(output) if "swizzled" in name]
    assert "swizzled" not in (output / "model.safetensors.index.json").read_text()
    assert not list(convert(output, "torch", tmp_path / "again").glob("*.swizzled"))


@pytest.mark.parametrize("target", ["channel", "deepseek", "modelopt", "mxfp4"])
@pytest.mark.parametrize(
    "change",
    [
        lambda names: [n for n in names if "gate" not in n],
        lambda names: [*names, "model.layers.0.self_attn.o_proj"],
    ],
)
def test_a_config_that_disagrees_with_the_tensors_is_caught(
    saved, tmp_path, monkeypatch, target, change
):
    def exclusions(*arguments, sound=quantizing.exclusions_of):
        found = sound(*arguments)
        return replace(found, modules=change(found.modules))

    monkeypatch.setattr(quantizing, "exclusions_of", exclusions)
    assert (
        rejection(saved("qwen3_moe"), TARGETS[target], tmp_path / "out").code == "config_mismatch"
    )


@pytest.mark.parametrize("target", ["channel", "deepseek", "modelopt"])
def test_exclusions_survive_a_renamed_prefix(tmp_path, target):
    names = ["model.visual.blocks.0.attn.qkv", "model.visual.merger.mlp.0", "lm_head"]
    names += [f"model.language_model.layers.0.mlp.{name}" for name in ("gate", "down_proj")]
    tensors = {f"{name}.weight": random(128, 128) for name in names}
    source = rewrite(tmp_path / "source", tensors, {"model_type": "qwen3_vl"})
    output = convert(source, TARGETS[target], tmp_path / "out")
    declared = read_config(output)["quantization_config"]
    listed = declared.get("ignore") or declared["modules_to_not_convert"]
    matches = {  # each as its loaders do
        "channel": lambda name, entry: (
            re.match(entry[3:], name) if entry[:3] == "re:" else name == entry
        ),
        "deepseek": str.endswith,
        "modelopt": fnmatch,
    }[target]
    served = ["visual.blocks.0.attn.qkv", "visual.merger.mlp.0", "language_model.lm_head"]
    served += [f"language_model.model.layers.0.mlp.{name}" for name in ("gate", "down_proj")]
    assert [name for name in served if not any(matches(name, e) for e in listed)] == served[-1:]
    if target == "modelopt":
        beside = json.loads((output / "hf_quant_config.json").read_text())["quantization"]
        assert (beside["exclude_modules"], beside["group_size"]) == (listed, 16)


@pytest.mark.parametrize(
    ("target", "problem"),
    [
        ({"format": "nvfp4", "skip": ["*.self_atn"]}, "matches no module"),
        ({"format": "nvfp4", "skip": ["*.k_proj"]}, "fuse .*k_proj with"),
        ({"format": "fp8", "skip": ["*.experts.0"]}, "fuse .*experts.0.* and 7 more"),
        ({"format": "fp8", "layout": "deepseek", "granularity": "channel"}, "one scale per block"),
    ],
)
def test_wrong_requests_are_refused(saved, target, problem):
    with pytest.raises(RequestError, match=problem):
        weighbridge.plan(saved("qwen3_moe"), target)


@every_target
def test_conv1d_is_refused_with_or_without_skips(tmp_path, target):
    tensors = {"h.0.attn.c_attn.weight": random(128, 384), "h.0.ln_1.weight": random(128)}
    source = rewrite(tmp_path / "source", tensors, {"model_type": "gpt2"})
    for skip in ([], ["*.ln_1"]):
        with pytest.raises(CheckpointError, match="gpt2 model, whose Conv1D"):
            convert(source, target | {"skip": skip}, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_report_on_fused_projections_carries_prompts_to_replay(saved, tmp_path):
    validation = {"tokens": 32, "prompts": ["Hi"], "max_new_tokens": 2}
    report = weighbridge.convert(
        saved("phi3"), "nvfp4", tmp_path / "out", validation=validation
    ).report
    assert "fused_with_one_scale" in codes_of(report.findings, "info")
    assert [sample.prompt for sample in report.generation.samples] == ["Hi"]
