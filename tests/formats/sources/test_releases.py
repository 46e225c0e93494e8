"""Models that are published quantized, against the decoders of transformers and of vLLM."""

import json
import shutil

import pytest
import torch
import transformers
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import weighbridge
from tests.conformance import environments
from tests.conformance.models import write_model
from tests.families import releases
from tests.families.leading import TINY, write_published
from tests.formats import tiny
from tests.formats.layouts.llama_cpp.converters import to_gguf
from tests.formats.layouts.llama_cpp.outputs import messages
from weighbridge.torch import load_state_dict

GPT_OSS, V4 = "gpt_oss-gpt_oss_mxfp4", "deepseek_v4-fp8_with_fp4_experts"
KIMI, K3 = "kimi_k25-int4_experts", "kimi_linear-kimi_k3"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    return lambda n: root / n if (root / n).exists() else write_published(root / n, TINY[n])


def decoded(folder):
    return load_state_dict(folder, dtype=torch.float32)


def test_gpt_oss_decodes_as_in_transformers(published):
    stored, ours = tiny.stored_tensors(published(GPT_OSS)), decoded(published(GPT_OSS))
    stacks = [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]
    assert len(stacks) == 4
    for name in stacks:
        parts = stored[f"{name}_blocks"], stored[f"{name}_scales"]
        assert torch.equal(ours[name], convert_moe_packed_tensors(*parts, dtype=torch.float32))


@pytest.mark.parametrize(
    "name",
    [
        V4,
        "deepseek_v4-deepseek_v41",
        "minimax_m3_vl-mxfp8",
        "mistral3+small4-static_fp8",
        "step3p7-block_fp8",
    ],
)
def test_fp8_and_its_fp4_experts_decode_as_in_transformers(name, published):
    stored, ours = tiny.stored_tensors(published(name)), decoded(published(name))
    coded = {n: t for n, t in stored.items() if t.dtype in (torch.int8, torch.float8_e4m3fn)}
    coded = {
        n: t for n, t in coded.items() if not t.shape[-2] % 128 or "mxfp8" in name or "41" in name
    }
    assert len(coded) > 5
    for each, codes in coded.items():
        scales = stored.get(f"{each}_scale_inv", stored.get(each.replace(".weight", ".scale")))
        assert torch.equal(
            ours[each], Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        )


def test_kimis_experts_decode_as_in_compressed_tensors(published):
    stored, ours = tiny.stored_tensors(published(KIMI)), decoded(published(KIMI))
    experts = [name.removesuffix("_packed") for name in stored if name.endswith("_packed")]
    assert len(experts) == 12
    for name in experts:
        codes = unpack_from_int32(stored[f"{name}_packed"], 4, stored[f"{name}_shape"].tolist())
        assert torch.equal(
            ours[name], codes * stored[f"{name}_scale"].float().repeat_interleave(32, 1)
        )


def test_kimi_k3s_experts_decode_as_in_transformers(published):
    stored, ours = tiny.stored_tensors(published(K3)), decoded(published(K3))
    experts = [name.removesuffix("_packed") for name in stored if name.endswith("_packed")]
    assert experts
    for name in experts:
        parts = stored[f"{name}_packed"].view(torch.int8), stored[f"{name}_scale"]
        assert torch.equal(ours[name], Fp8Dequantize(None)._dequantize_one(*parts, torch.float32))


_MX = {
    "type": "float",
    "num_bits": 8,
    "strategy": "group",
    "group_size": 32,
    "scale_dtype": "torch.uint8",
}
_GROUP = {"targets": ["Linear"], "weights": _MX, "input_activations": _MX | {"dynamic": True}}
SPELLINGS = {
    "minimax": ("weight_scale_inv", None),
    "bare": ("weight_scale_inv", {"quant_method": "mxfp8"}),
    "deepseek": (
        "scale",
        {"quant_method": "fp8", "weight_block_size": [1, 32], "scale_fmt": "ue8m0"},
    ),
    "modelopt": (
        "weight_scale",
        {"quant_method": "modelopt", "quant_algo": "MXFP8", "ignore": ["lm_head"]},
    ),
    "modelopt_mxfp8": ("weight_scale", {"quant_method": "modelopt_mxfp8", "ignore": ["lm_head"]}),
    "compressed-tensors": (
        "weight_scale",
        {
            "quant_method": "compressed-tensors",
            "format": "mxfp8-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": _GROUP},
            "ignore": ["lm_head"],
        },
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_mxfp8_is_read_in_each_spelling(spelling, tmp_path):
    original = write_model(tmp_path / "original", "llama")
    scale_name, declared = SPELLINGS[spelling]
    releases.mxfp8(folder := shutil.copytree(original, tmp_path / "mxfp8"), scale_name, declared)
    stored, module = tiny.stored_tensors(folder), "model.layers.1.mlp.down_proj"
    parts = stored[f"{module}.weight"], stored[f"{module}.{scale_name}"]
    theirs = environments.ask("vllm", "decode_mxfp8", *(t.view(torch.uint8).numpy() for t in parts))
    assert torch.equal(decoded(folder)[f"{module}.weight"], torch.from_numpy(theirs))
    inputs = weighbridge.open_checkpoint(folder).tensors[f"{module}.weight"].encoding.inputs
    assert (inputs.group_size, inputs.scale_dtype) == (32, "e8m0")
    report = weighbridge.validate(folder, original, validation=tiny.WEIGHTS_ONLY)
    assert tiny.codes_of(report.findings) == (
        {"transformers_misreads"} if "modelopt" in spelling else set()
    )


@pytest.mark.parametrize(
    ("name", "target"),
    [
        (GPT_OSS, "mxfp4"),
        (GPT_OSS, "nvfp4"),
        (GPT_OSS, "fp8"),
        (V4, "mxfp4"),
        (V4, {"format": "nvfp4", "layout": "modelopt", "swizzled_scales": True}),
        (V4, {"format": "fp8", "layout": "deepseek"}),
        (V4, {"format": "mixed"}),
        (V4, {"format": "nvfp4", "rounding": "weighted"}),
        (KIMI, "int4"),
        (K3, "nvfp4"),
    ],
    ids=str,
)
def test_experts_of_4_bits_lose_nothing_where_the_target_holds_them(
    name, target, published, tmp_path
):
    brief = {"calibration": {"tokens": 64}} if "rounding" in target else {}
    made = weighbridge.convert(
        published(name), target, tmp_path, validation=tiny.WEIGHTS_ONLY, **brief
    )
    experts = [each for each in made.report.tensors if ".experts." in each.name]
    assert experts and all(each.exact for each in experts)
    if "deepseek" in str(target):
        assert tiny.read_config(tmp_path)["expert_dtype"] == "fp8"
    else:
        assert "expert_dtype" not in tiny.read_config(tmp_path)


def test_gpt_oss_is_written_as_it_is_published_and_comes_back_from_gguf_so(published, tmp_path):
    source = published(GPT_OSS)
    for start in (source, to_gguf(source, tmp_path / "model.gguf", "gpt-4o")):
        folder = tiny.convert(start, "mxfp4", tmp_path / f"from-{start.suffix}")
        found, expected = map(tiny.stored_tensors, (folder, source))
        assert found.keys() == expected.keys()
        for name, tensor in expected.items():
            tiny.assert_same_bytes(found[name], tensor)


@pytest.mark.parametrize("rounding", ["nearest", "compensated"])
def test_a_plain_gpt_oss_becomes_what_transformers_decodes(rounding, tmp_path):
    source = write_model(tmp_path / "source", "gpt_oss")
    target = {"format": "mxfp4", "rounding": rounding, "max_shard_size": 300_000}
    fields = {"calibration": {"tokens": 256}} if rounding != "nearest" else {}
    report = weighbridge.convert(
        source, target, tmp_path / "out", validation=tiny.WEIGHTS_ONLY, **fields
    ).report
    if rounding != "nearest":
        assert all(layer.tokens for layer in report.calibration.layers)
        plain = tiny.convert(source, "mxfp4", tmp_path / "plain")
        name = "model.layers.1.mlp.experts.down_proj_blocks"
        assert not torch.equal(*(tiny.stored_tensors(f)[name] for f in (plain, tmp_path / "out")))
    decoding = transformers.Mxfp4Config(dequantize=True)
    stock = tiny.stock_model(tmp_path / "out", quantization_config=decoding).float()
    assert tiny.distance(tiny.logits(stock), tiny.logits(tiny.our_model(tmp_path / "out"))) < 1e-4


def test_blocks_too_small_for_nvfp4s_scales_are_rounded_and_no_others(published, tmp_path):
    source, name = shutil.copytree(published(K3), tmp_path / "source"), ".experts.0.w2.weight"

    def shrink_first_block(each, scales):
        if each.endswith(f"{name}_scale"):
            scales[0, 0] -= 30

    releases.rewrite(source, shrink_first_block)
    before, after = map(decoded, (source, tiny.convert(source, "nvfp4", tmp_path / "out")))
    [name] = (each for each in before if each.endswith(name))
    assert before[name][0, :32].any() and not after[name][0, :32].any()
    assert torch.equal(before[name].flatten()[32:], after[name].flatten()[32:])


def test_nvfp4_keeps_its_codes_in_the_other_layout(tmp_path):
    source = write_model(tmp_path / "source", "llama")
    first = tiny.convert(
        source, {"format": "nvfp4", "layout": "modelopt", "scale_search": False}, tmp_path / "a"
    )
    report = weighbridge.convert(
        first, "nvfp4", tmp_path / "b", validation=tiny.WEIGHTS_ONLY
    ).report
    assert "14 of 14" in messages(report, "repacked")
    ours, theirs = map(tiny.stored_tensors, (tmp_path / "b", first))
    module = "model.layers.0.self_attn.k_proj"
    tiny.assert_same_bytes(ours[f"{module}.weight_packed"], theirs[f"{module}.weight"])
    tiny.assert_same_bytes(*(each[f"{module}.weight_scale"] for each in (ours, theirs)))
    torch.testing.assert_close(decoded(tmp_path / "b"), decoded(first), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("name", "ending", "damage"),
    [
        (GPT_OSS, "down_proj_scales", lambda t: t[:, 1:]),
        (GPT_OSS, "down_proj_blocks", lambda t: t.flatten(-2)),
        (V4, "experts.1.w1.scale", lambda t: t[:, 1:]),
        ("mistral3+small4-static_fp8", "gate_up_proj_activation_scale", lambda t: t[1:]),
    ],
)
def test_a_part_of_the_wrong_shape_is_named(name, ending, damage, published, tmp_path):
    folder = shutil.copytree(published(name), tmp_path / "source")
    releases.rewrite(folder, lambda each, t: {each: damage(t)} if each.endswith(ending) else None)
    with pytest.raises(weighbridge.WeighbridgeError, match=ending):
        weighbridge.plan(folder, "torch")


def _comfy_file(folder, kind, dtype=torch.float8_e4m3fn, format="float8_e4m3fn"):
    """Returns the file, and its weights as ComfyUI makes them: the codes, cast, times the scale."""
    torch.manual_seed(0)
    tensors, expected, header = {}, {}, {"format": "pt"}
    modules = [f"model.diffusion_model.blocks.{n}.attn.q" for n in (0, 1)]
    scale_names = (
        ("scale_weight", "scale_input") if kind == "old" else ("weight_scale", "input_scale")
    )
    for module in modules:
        codes, scale = (torch.randn(64, 32) * 50).to(dtype), torch.tensor(0.003)
        tensors |= {f"{module}.weight": codes, f"{module}.bias": torch.randn(64)}
        tensors |= {f"{module}.{name}": scale.clone() for name in scale_names}
        expected |= {
            f"{module}.weight": codes.float() * scale,
            f"{module}.bias": tensors[f"{module}.bias"],
        }
        if kind == "by layer":
            settings = json.dumps({"format": format}).encode()
            tensors[f"{module}.comfy_quant"] = torch.tensor(list(settings), dtype=torch.uint8)
    if kind == "old":
        tensors["model.diffusion_model.scaled_fp8"] = torch.zeros(0).to(dtype)
    if kind == "in header":
        layers = {module: {"format": format} for module in modules}
        header["_quantization_metadata"] = json.dumps({"format_version": "1.0", "layers": layers})
    tiny.save_file(tensors, folder / "dit.safetensors", header)
    return folder / "dit.safetensors", expected


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("kind", ["old", "by layer", "in header"])
def test_comfyuis_scaled_fp8_is_decoded(kind, dtype, tmp_path):
    file, expected = _comfy_file(tmp_path, kind, dtype)
    tiny.convert(file, {"format": "torch", "dtype": "float32"}, tmp_path / "out")
    torch.testing.assert_close(tiny.stored_tensors(tmp_path / "out"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["by layer", "in header"])
def test_comfyuis_other_formats_are_refused_by_name(kind, tmp_path):
    with pytest.raises(weighbridge.WeighbridgeError, match="ComfyUI's mxfp8"):
        weighbridge.plan(_comfy_file(tmp_path, kind, format="mxfp8")[0], "torch")
