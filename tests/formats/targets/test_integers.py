"""The `int4` and `int8` targets, held to stock transformers and to compressed-tensors."""

import pytest
import torch

import weighbridge
from tests.formats.tiny import (
    WEIGHTS_ONLY,
    assert_same_bytes,
    codes_of,
    convert,
    distance,
    logits,
    our_model,
    read_config,
    rewrite,
    stock_model,
    stored_tensors,
)
from tests.makers.writers import write_compressed_tensors
from weighbridge.contract.errors import RequestError
from weighbridge.torch.loading import load_state_dict

TARGETS = {
    "int4": {"format": "int4"},
    "int4-asymmetric": {"format": "int4", "symmetric": False, "group_size": 32},
    "w8a16": {"format": "int8", "activations": "none"},
    "w8a8": {"format": "int8"},
}


def declared_weights(folder):
    [group] = read_config(folder)["quantization_config"]["config_groups"].values()
    return group["weights"]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("name", TARGETS)
def test_stock_transformers_gives_our_logits(saved, tmp_path, family, name):
    output = convert(saved(family), TARGETS[name], tmp_path / "out")
    warned = codes_of(weighbridge.plan(saved(family), TARGETS[name]).findings)
    if family == "qwen3_moe" and name in ("int4-asymmetric", "w8a8"):
        assert warned == {"transformers_refuses"}
        with pytest.raises((RuntimeError, AssertionError)):
            stock_model(output)
        return
    assert not warned
    ours, stock = our_model(output), stock_model(output)
    if name == "w8a8":
        assert_each_layer_agrees(ours, stock)
        return
    rounding = distance(logits(our_model(saved(family))), logits(ours))
    # Beside int8's small error, it shows that transformers decodes experts in bfloat16.
    share = 0.1 if name == "w8a16" else 0.02
    assert distance(logits(stock), logits(ours)) < share * rounding


@torch.no_grad()
def assert_each_layer_agrees(ours, stock):
    """Rounded inputs blow the last bit of a sum up, so each layer is given the same inputs."""
    logits(stock)  # It decodes its weights when it first runs.
    layers = [name for name, _ in stock.named_modules() if name.endswith("_proj")]
    assert len(layers) == 14
    for name in layers:
        layer = stock.get_submodule(name)
        inputs = torch.randn(1, 8, layer.in_features, generator=torch.Generator().manual_seed(0))
        assert distance(ours.get_submodule(name)(inputs), layer(inputs)) < 1e-5


@pytest.mark.parametrize("symmetric", [True, False])
def test_without_search_the_tensors_are_compressed_tensors_own(saved, tmp_path, symmetric):
    target = {"format": "int4", "group_size": 64, "symmetric": symmetric, "scale_search": False}
    ours = stored_tensors(convert(saved("llama"), target, tmp_path / "ours"))
    folder = tmp_path / "theirs"
    write_compressed_tensors(saved("llama"), folder, symmetric=symmetric, group_size=64)
    theirs = stored_tensors(folder)
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape)
        # compressed-tensors rounds each quotient, and each range, to bfloat16 on the way.
        if symmetric and not name.endswith("weight_packed"):
            assert_same_bytes(ours[name], tensor)
    assert error_of(tmp_path / "ours", saved("llama")) <= error_of(folder, saved("llama"))


def error_of(folder, source):
    found, expected = (load_state_dict(each, dtype=torch.float32) for each in (folder, source))
    return sum(float((found[name] - weight).square().sum()) for name, weight in expected.items())


@pytest.mark.parametrize("symmetric", [True, False])
def test_the_search_lowers_the_error(saved, tmp_path, symmetric):
    source, target = saved("llama"), {"format": "int4", "symmetric": symmetric}
    searched = convert(source, target, tmp_path / "searched")
    plain = convert(source, target | {"scale_search": False}, tmp_path / "plain")
    assert error_of(searched, source) < 0.95 * error_of(plain, source)


@pytest.mark.parametrize(("columns", "size"), [(384, 128), (192, 64), (96, 32)])
def test_the_largest_group_that_fits_every_layer_is_chosen(saved, tmp_path, columns, size):
    output = convert(saved("llama", intermediate_size=columns), "int4", tmp_path / "out")
    assert declared_weights(output)["group_size"] == size


def test_a_layer_that_no_group_fits_gets_a_cure_that_works(saved, tmp_path):
    source = saved("llama", intermediate_size=80)
    with pytest.raises(RequestError, match=r"80 columns.* add '\*\.down_proj' to `target.skip`"):
        weighbridge.plan(source, "int4")
    stock_model(convert(source, {"format": "int4", "skip": ["*.down_proj"]}, tmp_path / "skipped"))
    stock_model(convert(source, "int8", tmp_path / "int8"))


def test_a_group_size_that_does_not_fit_is_refused(saved):
    with pytest.raises(RequestError, match="leave `group_size` out"):
        weighbridge.plan(
            saved("llama", intermediate_size=96), {"format": "int4", "group_size": 128}
        )


def test_a_column_of_outliers_is_no_damage(saved, tmp_path):
    tensors = stored_tensors(saved("llama"))
    tensors["model.layers.1.mlp.down_proj.weight"][:, 3] *= 20
    source = rewrite(tmp_path / "source", tensors, read_config(saved("llama")))
    output = convert(source, "int4", tmp_path / "out")
    assert weighbridge.validate(output, source, validation=WEIGHTS_ONLY).verdict == "warn"


def test_scales_have_the_dtype_in_which_the_model_runs(saved, tmp_path):
    half = convert(saved("llama"), {"format": "torch", "dtype": "float16"}, tmp_path / "half")
    stored = stored_tensors(convert(half, "int4", tmp_path / "out"))
    assert stored["model.layers.0.mlp.up_proj.weight_scale"].dtype == torch.float16
