"""Whole conversions against the bytes that other people's quantizers wrote."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import weighbridge
from tests.formats.tiny import assert_same_bytes, convert, stored_tensors
from tests.golden import golden_tensors

LAYER = "model.layers.0.self_attn"
MODELOPT = {"format": "nvfp4", "layout": "modelopt", "scale_search": False}


def converted(tmp_path, weights, target):
    source = tmp_path / "source"
    source.mkdir()
    (source / "config.json").write_text('{"model_type": "llama"}')
    for number, (name, weight) in enumerate(weights.items(), 1):
        file = source / f"model-{number}-of-{len(weights)}.safetensors"
        save_file({f"{LAYER}.{name}.weight": weight}, file)
    output = convert(
        source, target, tmp_path / "out", validation={"level": "weights", "enforce": False}
    )
    return {name.removeprefix(f"{LAYER}."): t for name, t in stored_tensors(output).items()}


@pytest.mark.parametrize(
    ("case", "producer", "options"),
    [
        *((case, "gaudi_f32", {"layout": "scale-weight"}) for case in "ab"),
        *((case, "ct_tensor_f32", {"granularity": "tensor"}) for case in "ab"),
        *((case, "ct_channel_f32", {}) for case in "ab"),
        ("ragged", "ct_block_f32", {"granularity": "block"}),
    ],
)
def test_fp8(tmp_path, case, producer, options):
    golden = golden_tensors("fp8")
    found = converted(tmp_path, {"o_proj": golden[f"{case}.in"]}, {"format": "fp8", **options})
    assert len(found) == 2
    for name, tensor in found.items():
        assert_same_bytes(tensor, golden[name.replace("o_proj", f"{case}.{producer}")])


def test_deepseek_blocks_equal_those_of_compressed_tensors(tmp_path):
    golden = golden_tensors("fp8")
    found = converted(
        tmp_path, {"o_proj": golden["ragged.in"]}, {"format": "fp8", "layout": "deepseek"}
    )
    assert_same_bytes(found["o_proj.weight"], golden["ragged.ct_block_f32.weight"])
    assert_same_bytes(found["o_proj.weight_scale_inv"], golden["ragged.ct_block_f32.weight_scale"])


def test_powers_of_two_equal_those_of_transformers(tmp_path):
    golden = golden_tensors("fp8")
    target = {"format": "fp8", "layout": "deepseek", "power_of_two_scales": True}
    found = converted(tmp_path, {"o_proj": golden["block.in"]}, target)
    assert_same_bytes(found["o_proj.weight"], golden["block.hf_ue8m0.weight"])
    expected = torch.exp2(golden["block.hf_ue8m0.weight_scale_inv"].float() - 127)
    assert_same_bytes(found["o_proj.weight_scale_inv"], expected)


def test_float_blocks_differ_from_those_of_transformers_only_at_ties(tmp_path):
    """It multiplies by a rounded reciprocal where we divide."""
    golden = golden_tensors("fp8")
    found = converted(
        tmp_path, {"o_proj": golden["block.in"]}, {"format": "fp8", "layout": "deepseek"}
    )
    scales = found["o_proj.weight_scale_inv"]
    torch.testing.assert_close(scales, golden["block.hf_float.weight_scale_inv"], rtol=3e-7, atol=0)
    ours, theirs = found["o_proj.weight"].float(), golden["block.hf_float.weight"].float()
    quotients, differ = golden["block.in"] / scales.repeat_interleave(128, 1), ours != theirs
    torch.testing.assert_close(quotients[differ], (ours + theirs)[differ] / 2, rtol=5e-7, atol=0)


@pytest.mark.parametrize("case", ["a", "b"])
def test_nvfp4_without_search_is_modelopt_s(tmp_path, case):
    golden = golden_tensors("nvfp4")
    found = converted(
        tmp_path, {"o_proj": golden[f"{case}.in"]}, MODELOPT | {"swizzled_scales": True}
    )
    for name in ("weight", "weight_scale", "weight_scale_2"):
        assert_same_bytes(found[f"o_proj.{name}"], golden[f"{case}.modelopt.{name}"])
    with safe_open(tmp_path / "out/scales-00001-of-00001.swizzled", "pt") as file:
        name = f"{LAYER}.o_proj.weight_scale_swizzled"
        expected = golden[f"{case}.modelopt.weight_scale_swizzled"]
        assert_same_bytes(file.get_tensor(name).flatten(), expected)
        assert file.metadata()[name] == "{},{}".format(*golden[f"{case}.in"].shape)
    decoded = weighbridge.open_checkpoint(tmp_path / "out").tensors[f"{LAYER}.o_proj.weight"].read()
    assert torch.equal(torch.from_numpy(decoded), golden[f"{case}.modelopt.dequant"])


@pytest.mark.parametrize("case", ["a", "b"])
def test_nvfp4_in_compressed_tensors_has_its_global_scale(tmp_path, case):
    golden = golden_tensors("nvfp4")
    target = {"format": "nvfp4", "scale_search": False}
    found = converted(tmp_path, {"o_proj": golden[f"{case}.in"]}, target)
    assert_same_bytes(found["o_proj.weight_packed"], golden[f"{case}.modelopt.weight"])
    assert_same_bytes(found["o_proj.weight_scale"], golden[f"{case}.modelopt.weight_scale"])
    expected = golden[f"{case}.ct_f32.weight_global_scale"]
    assert_same_bytes(found["o_proj.weight_global_scale"], expected)


@pytest.mark.parametrize("pattern", ["{}_proj", "to_{}", "add_{}_proj"])
def test_a_fused_group_shares_modelopt_s_global_scale_across_shards(tmp_path, pattern):
    golden = golden_tensors("nvfp4")
    weights = {pattern.format(part): golden[f"qkv.{part}.in"] for part in "qkv"}
    found = converted(tmp_path, weights, MODELOPT | {"max_shard_size": 1})
    for part, module in zip("qkv", weights, strict=True):
        assert_same_bytes(found[f"{module}.weight"], golden[f"qkv.{part}.weight"])
        assert_same_bytes(found[f"{module}.weight_scale"], golden[f"qkv.{part}.weight_scale"])
        assert_same_bytes(found[f"{module}.weight_scale_2"], golden["qkv.weight_scale_2"])


def test_mxfp4_is_that_of_compressed_tensors(tmp_path):
    golden = golden_tensors("mxfp4")
    found = converted(tmp_path, {"o_proj": golden["a.in"]}, "mxfp4")
    assert_same_bytes(found["o_proj.weight_packed"], golden["a.ct.weight"])
    assert_same_bytes(found["o_proj.weight_scale"], golden["a.ct.scale"])
