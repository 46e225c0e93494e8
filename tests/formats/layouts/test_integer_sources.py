"""Integer and NF4 checkpoints that their makers wrote: their values, repacking and faults."""

import json
from functools import cache, partial

import numpy as np
import pytest
import torch

import weighbridge
from tests.formats.containers.gguf.files import Type
from tests.formats.layouts.llama_cpp.converters import stand_in
from tests.formats.tiny import (
    WEIGHTS_ONLY,
    codes_of,
    convert,
    read_config,
    rewrite,
    stored_tensors,
)
from tests.makers import writers
from weighbridge.contract.errors import CheckpointError
from weighbridge.torch.loading import load_state_dict

packed, gptq = writers.write_compressed_tensors, writers.write_gptq
SOURCES = {
    "packed": packed,
    "packed-asymmetric": partial(packed, symmetric=False, group_size=128),
    "packed-g_idx": partial(packed, symmetric=False, g_idx=True),
    "packed-unpacked-zeros": partial(packed, symmetric=False, release="0.9.1"),
    "packed-channel": partial(packed, strategy="channel"),
    "packed-3": partial(packed, bits=3, symmetric=False),
    "packed-8": partial(packed, bits=8, strategy="channel"),
    "bytes-dynamic": partial(
        packed, bits=8, strategy="channel", format="int-quantized", activations="dynamic"
    ),
    "bytes-static": partial(
        packed, bits=8, strategy="tensor", format="int-quantized", activations="static-asymmetric"
    ),
    "gptq": gptq,
    "gptq-asymmetric": partial(gptq, sym=False),
    "gptq-v2": partial(gptq, sym=False, version=2),
    "gptq-desc_act": partial(gptq, desc_act=True),
    "gptq-3": partial(gptq, bits=3, sym=False),
    "gptq-dynamic": partial(gptq, dynamic={r"-:.*o_proj": {}, r"+:.*up_proj": {"bits": 8}}),
    "autogptq": partial(writers.write_autogptq, sym=False),
    "autogptq-2": partial(writers.write_autogptq, bits=2, sym=False),
    "awq": writers.write_awq,
    "awq-partly": partial(writers.write_awq, modules_to_not_convert=["down_proj"]),
    "nf4": writers.write_nf4,
    "nf4-nested": partial(writers.write_nf4, nested=True, quant_storage="bfloat16"),
    "fp4": partial(writers.write_nf4, quant_type="fp4"),
}
MODULE = "model.layers.1.mlp.down_proj"
WEIGHT = f"{MODULE}.weight"


@pytest.fixture(scope="module")
def made(saved, tmp_path_factory):
    """Gives a maker's folder, and the maker's own values of it."""

    @cache
    def make(kind):
        folder = tmp_path_factory.mktemp(kind) / "model"
        return folder, SOURCES[kind](saved("llama"), folder)

    return make


def assert_values(folder, expected):
    found = load_state_dict(folder, dtype=torch.float32)
    assert len(expected) >= 12
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-6, atol=1e-8, err_msg=name)


def changed(folder, tmp_path, tensors=None, **declared):
    config = read_config(folder)
    config["quantization_config"] |= declared
    return rewrite(tmp_path / "changed", tensors or stored_tensors(folder), config)


def failures(folder, reference):
    report = weighbridge.validate(folder, reference, validation=WEIGHTS_ONLY)
    return [finding for finding in report.findings if finding.severity == "fail"]


@pytest.mark.parametrize("kind", SOURCES)
def test_each_decodes_to_its_makers_values_and_passes(made, saved, kind):
    folder, expected = made(kind)
    assert_values(folder, expected)
    report = weighbridge.validate(folder, saved("llama"), validation=WEIGHTS_ONLY)
    assert not codes_of(report.findings, "fail"), report.findings
    assert all(gate.verdict == "pass" for gate in report.gates)


@pytest.mark.parametrize("kind", ["packed-g_idx", "bytes-dynamic", "gptq-desc_act", "awq", "nf4"])
def test_each_is_run(made, saved, kind):
    validation = {"level": "generation", "tokens": 256, "prompts": []}
    report = weighbridge.validate(made(kind)[0], saved("llama"), validation=validation)
    assert 0 < report.generation.kl_mean < 0.1


@pytest.mark.parametrize(
    "kind",
    [
        "packed",
        "packed-asymmetric",
        "packed-unpacked-zeros",
        "packed-channel",
        "gptq",
        "gptq-asymmetric",
        "gptq-v2",
        "autogptq",
        "awq",
        "awq-partly",
    ],
)
def test_codes_are_repacked_without_loss(made, tmp_path, kind):
    folder, expected = made(kind)
    result = weighbridge.convert(folder, "int4", tmp_path / "out", validation=WEIGHTS_ONLY)
    assert "repacked" in codes_of(result.report.findings, "info")
    assert all(tensor.exact for tensor in result.report.tensors)
    assert_values(tmp_path / "out", expected)


def test_q4_0_is_repacked_without_loss(saved, tmp_path):
    contents = stand_in(saved("llama"))
    for name in [name for name in contents.tensors if "ffn_" in name and "norm" not in name]:
        contents.put(name, contents.values(name), Type.Q4_0)
    source = contents.save(tmp_path / "model.gguf")
    output = convert(source, "int4", tmp_path / "out")
    assert f"{MODULE}.weight_packed" in stored_tensors(output)
    found, expected = (load_state_dict(each, dtype=torch.float32) for each in (output, source))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("gptq-desc_act", {}, "out of order"),
        ("awq", {"symmetric": True}, "zero points"),
        ("gptq", {"group_size": 128}, "groups of 32"),
        ("packed-8", {}, "has 8 bits"),
    ],
)
def test_the_plan_says_why_codes_are_rounded_again(made, kind, options, reason):
    findings = weighbridge.plan(made(kind)[0], {"format": "int4"} | options).findings
    assert "repacked" not in codes_of(findings, "info")
    assert any(f.code == "rounded_again" and reason in f.message for f in findings)


@pytest.mark.parametrize(
    ("kind", "options", "name"),
    [
        ("gptq-dynamic", {}, "model.layers.0.mlp.up_proj.weight"),
        ("gptq", {"quantize_lm_head": True}, "lm_head.weight"),
    ],
)
def test_a_layer_that_is_rounded_beside_repacked_ones_is_named(made, kind, options, name):
    findings = weighbridge.plan(made(kind)[0], {"format": "int4"} | options).findings
    named = {finding.code: finding.tensor for finding in findings}
    assert (named["repacked"], named["rounded_again"]) == (None, name)


@pytest.mark.parametrize(
    "declared", [{"lm_head": True}, {"modules_in_block_to_quantize": [["mlp.up_proj"]]}]
)
def test_a_config_that_names_other_layers_is_rejected(made, saved, tmp_path, declared):
    found = failures(changed(made("gptq")[0], tmp_path, **declared), saved("llama"))
    assert [finding.code for finding in found] == ["config_mismatch"]


@pytest.mark.parametrize("kind", ["packed-g_idx", "gptq-desc_act", "awq", "nf4-nested"])
def test_each_converts_onward(made, tmp_path, kind):
    folder, expected = made(kind)
    output = convert(folder, "fp8", tmp_path / "out")
    found = load_state_dict(output, dtype=torch.float32)[WEIGHT].numpy()
    assert np.linalg.norm(found - expected[WEIGHT]) < 0.04 * np.linalg.norm(found)


@pytest.mark.parametrize("factor", [0.75, 1.25])
@pytest.mark.parametrize("place", [slice(None), 300], ids=["all", "one"])
@pytest.mark.parametrize(
    ("kind", "part"),
    [
        ("packed-asymmetric", "weight_scale"),
        ("packed-g_idx", "weight_scale"),
        ("bytes-dynamic", "weight_scale"),
        ("gptq-desc_act", "scales"),
        ("awq", "scales"),
        ("nf4", "weight.absmax"),
    ],
)
def test_a_wrong_scale_is_named(made, saved, tmp_path, kind, part, place, factor):
    tensors = stored_tensors(made(kind)[0])
    scales = tensors[f"{MODULE}.{part}"].view(-1)
    scales[place if place != 300 else 300 % len(scales)] *= factor
    [failure] = failures(changed(made(kind)[0], tmp_path, tensors), saved("llama"))
    assert (failure.tensor, failure.cause) == (WEIGHT, "scale_factor")


def test_a_row_that_gptq_moved_far_is_told_from_a_damaged_one(saved, tmp_path):
    def verdict(name, noise, change):
        generator, tensors = torch.Generator().manual_seed(0), stored_tensors(saved("llama"))
        weight = tensors[WEIGHT]
        weight += noise * weight.std() * torch.randn(weight.shape, generator=generator)
        weight[7] = change(weight[7], weight.std() * torch.randn(384, generator=generator))
        moved = rewrite(tmp_path / name, tensors, read_config(saved("llama")))
        packed(moved, tmp_path / f"{name}-packed")
        return [f.tensor for f in failures(tmp_path / f"{name}-packed", saved("llama"))]

    assert verdict("compensated", 0.05, lambda row, noise: row + 1.5 * noise) == []
    assert verdict("only-rounded", 0, lambda row, noise: row + 1.5 * noise) == [WEIGHT]
    assert verdict("replaced", 0.05, lambda row, noise: noise) == [WEIGHT]


def test_zero_points_of_the_other_version_are_diagnosed(made, saved, tmp_path):
    folder = changed(made("gptq-v2")[0], tmp_path, checkpoint_format="gptq", format="gptq")
    assert {failure.cause for failure in failures(folder, saved("llama"))} >= {"zero_points"}


@pytest.mark.parametrize(
    ("kind", "declared", "problem"),
    [
        ("gptq", {"group_size": 64}, "scales.* should be .* group of 64"),
        ("gptq", {"bits": 8}, "qweight.* 8 bits"),
        ("gptq", {"bits": "four"}, "whole numbers for `bits`"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "correct `sym` or `checkpoint_format`"),
        ("gptq", {"checkpoint_format": "marlin"}, "rearranged for one kernel"),
        ("gptq", {"dynamic": {"-:.*down_proj": {}}}, "`dynamic` leaves it out"),
        ("gptq-asymmetric", {"sym": True}, "correct `sym`"),
        ("gptq-desc_act", {"desc_act": False}, "only under `desc_act`"),
        ("awq", {"group_size": 128}, "scales.* should be .* group of 128"),
        ("awq", {"version": "gemv"}, "rearranged for a kernel"),
    ],
)
def test_a_config_that_contradicts_its_tensors_is_an_error(made, tmp_path, kind, declared, problem):
    with pytest.raises(CheckpointError, match=problem):
        convert(changed(made(kind)[0], tmp_path, **declared), "torch", tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "weights", "problem"),
    [
        ("packed", {"group_size": 64}, "weight_scale.* should be .* group of 64"),
        ("packed", {"num_bits": 8}, "weight_packed.* 8 bits"),
        ("packed", {"symmetric": False}, "weight_zero_point is missing"),
        ("packed", {"actorder": "group"}, "weight_g_idx is missing"),
        ("packed-asymmetric", {"symmetric": True}, "set `symmetric` to false"),
        ("bytes-dynamic", {"num_bits": 4}, "more than the 4 bits"),
    ],
)
def test_a_group_that_contradicts_its_tensors_is_an_error(made, tmp_path, kind, weights, problem):
    groups = read_config(made(kind)[0])["quantization_config"]["config_groups"]
    for group in groups.values():
        group["weights"] |= weights
    with pytest.raises(CheckpointError, match=problem):
        convert(changed(made(kind)[0], tmp_path, config_groups=groups), "torch", tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "name", "old_names"),
    [
        ("gptq", "quantize_config.json", {}),
        ("awq", "quant_config.json", {"bits": "w_bit", "group_size": "q_group_size"}),
    ],
)
def test_early_releases_keep_their_settings_in_a_file(made, tmp_path, kind, name, old_names):
    folder, expected = made(kind)
    config = read_config(folder)
    declared = {old_names.get(k, k): v for k, v in config.pop("quantization_config").items()}
    del declared["quant_method"]
    early = rewrite(tmp_path / "early", stored_tensors(folder), config)
    (early / name).write_text(json.dumps(declared))
    output = convert(early, "int4", tmp_path / "out")
    assert_values(output, expected)
    assert not (output / name).exists()
