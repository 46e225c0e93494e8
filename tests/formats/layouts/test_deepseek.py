"""DeepSeek-V3 as it is shipped: block FP8, scales in other shards, a prediction layer, its size."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import weighbridge
from tests.formats.header_only import DECLARED, write_deepseek_v3
from tests.formats.tiny import codes_of, read_config, stored_tensors, tiny_model, write_model

GENERATION = {"level": "generation", "tokens": 64, "prompts": ["Hi"], "max_new_tokens": 3}
MTP = "model.layers.2"


def expand(scales, shape):
    return scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("deepseek"), "deepseek_v3")
    weights, scales = stored_tensors(folder), {}
    weights |= {
        n.replace("model.layers.1", MTP): w.clone() for n, w in weights.items() if "layers.1" in n
    }
    mtp = {"eh_proj": (256, 512), "embed_tokens": (256, 256), "shared_head.head": (256, 256)}
    mtp |= dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (256,))
    weights |= {
        f"{MTP}.{name}.weight": torch.randn(shape).bfloat16() for name, shape in mtp.items()
    }
    for name, weight in weights.items():
        if "_proj" in name and "eh_proj" not in name:
            amax = torch.nn.functional.max_pool2d(weight.float().abs()[None], 128, ceil_mode=True)[
                0
            ]
            scales[f"{name}_scale_inv"] = amax / 448
            weights[name] = (weight / expand(amax / 448, weight.shape)).to(torch.float8_e4m3fn)
    (folder / "model.safetensors").unlink()
    save_file(weights, folder / "model-00001-of-000002.safetensors")
    save_file(scales, folder / "model-00002-of-000002.safetensors")
    config = read_config(folder) | {"quantization_config": DECLARED}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def converted(source, target, output):
    report = weighbridge.convert(source, target, output, validation=GENERATION).report
    assert report.generation.samples[0].candidate
    assert report.generation.kl_mean < 0.05
    assert "config_mismatch" not in codes_of(report.findings, "info")
    return output


def test_it_goes_to_bfloat16_exactly(shipped, tmp_path):
    output = converted(shipped, "torch", tmp_path / "bf16")
    stored, found = stored_tensors(shipped), stored_tensors(output)
    assert stored["model.layers.0.self_attn.kv_a_proj_with_mqa.weight"].shape == (160, 256)
    assert found.keys() == {name for name in stored if not name.endswith("_scale_inv")}
    for name, weight in found.items():
        scales = stored.get(f"{name}_scale_inv")
        expected = stored[name]
        if scales is not None:
            expected = (expected.float() * expand(scales, weight.shape)).bfloat16()
        assert torch.equal(weight, expected)
    assert "quantization_config" not in read_config(output)
    assert (output / "tokenizer.json").read_bytes() == (shipped / "tokenizer.json").read_bytes()
    loaded = type(tiny_model("deepseek_v3")).from_pretrained(output)
    assert loaded.generate(torch.tensor([[5, 6]]), min_new_tokens=3, max_new_tokens=3).shape == (
        1,
        5,
    )


def test_it_goes_through_every_layout_and_back_to_its_own(shipped, tmp_path):
    targets = ["torch", {"format": "fp8", "layout": "scale-weight"}, "nvfp4"]
    targets.append({"format": "fp8", "layout": "deepseek", "skip": ["lm_head"]})
    folder = shipped
    for step, target in enumerate(targets):
        folder = converted(folder, target, tmp_path / str(step))
    found, expected = stored_tensors(folder), stored_tensors(shipped)
    assert {n: (t.dtype, t.shape) for n, t in found.items()} == {
        n: (t.dtype, t.shape) for n, t in expected.items()
    }
    declared = read_config(folder)["quantization_config"]
    assert declared.items() >= DECLARED.items()
    unquantized = {
        "lm_head",
        "model.layers.1.mlp.gate",
        f"{MTP}.eh_proj",
        f"{MTP}.shared_head.head",
    }
    assert unquantized <= set(declared["modules_to_not_convert"])


@pytest.mark.parametrize("layout", ["compressed-tensors", "scale-weight", "deepseek"])
@pytest.mark.parametrize(
    ("options", "largest"),
    [
        ({"hardware": "gaudi2"}, 120),
        ({"hardware": "gaudi2", "weight_backoff": 1}, 240),
        ({"hardware": "gaudi3"}, 224),
    ],
)
def test_it_goes_to_gaudi_in_one_job(shipped, tmp_path, layout, options, largest):
    target = {"format": "fp8", "layout": layout, **options}
    weighbridge.convert(shipped, target, tmp_path / "out", validation={"level": "weights"})
    codes = [t for t in stored_tensors(tmp_path / "out").values() if t.dtype == torch.float8_e4m3fn]
    # A lower code is taken where the largest would make the whole matrix too large.
    assert codes and all(largest / 2 < tensor.float().abs().max() <= largest for tensor in codes)


_PLAN = """
import json, pathlib, re, sys, weighbridge
plan = weighbridge.plan(sys.argv[1], "nvfp4")
peak = re.search(r"VmHWM:\\s*(\\d+) kB", pathlib.Path("/proc/self/status").read_text())
print(json.dumps([int(peak[1]) * 1024, plan.source_bytes, plan.quantized_share, len(plan.files)]))
"""


def test_planning_at_its_real_size_takes_under_512_mib(tmp_path):
    assert write_deepseek_v3(tmp_path / "v3", layers=59, shards=163) > 91_000
    output = subprocess.check_output([sys.executable, "-c", _PLAN, tmp_path / "v3"])
    peak, source_bytes, share, files = json.loads(output)
    assert source_bytes > 670e9
    assert share > 0.99
    assert files <= 500
    assert peak < 512 * 2**20
