"""Every stored format to every target, held to the tensors that transformers saved."""

import pytest
import torch

import weighbridge
from tests.formats.containers.gguf.files import Type
from tests.formats.layouts.llama_cpp.converters import stand_in
from tests.formats.tiny import WEIGHTS_ONLY, codes_of, convert, stored_tensors
from weighbridge.torch.loading import load_state_dict

TARGETS = {
    "pt": {"format": "torch", "container": "pt"},
    "block": {"format": "fp8", "layout": "deepseek"},
    "nvfp4": {"format": "nvfp4", "layout": "modelopt"},
    "mxfp4": {"format": "mxfp4"},
    "int4": {"format": "int4"},
    "int8": {"format": "int8"},
    "amx-ranks": {"format": "amx"},
    "amx-int8": {"format": "amx", "layout": "tensors", "quantize": "int8"},
}
# The relative error of each on Gaussian weights, with a margin.
ERRORS = {"gguf": 0.01, "packed": 0.01, "block": 0.04, "nvfp4": 0.11, "mxfp4": 0.13}
ERRORS |= {"amx-int8": 0.015, "int4": 0.12, "int8": 0.015}


def write_source(kind, original, folder):
    if kind in TARGETS:
        return convert(original, TARGETS[kind], folder / "source")
    contents = stand_in(original)
    for name, (stored_as, _) in contents.tensors.items():
        if stored_as == Type.BF16:
            contents.put(name, contents.values(name), Type.Q8_0)
    path = contents.save(folder / "model.gguf")
    packed = {"format": "torch", "packed": True}
    return path if kind == "gguf" else convert(path, packed, folder / "source")


def assert_valid(candidate, reference=None):
    report = weighbridge.validate(candidate, reference, validation=WEIGHTS_ONLY)
    assert not codes_of(report.findings, "fail"), (candidate, report.findings)


@pytest.mark.parametrize("kind", ["gguf", "packed", *TARGETS])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_each_source_reaches_each_target(saved, tmp_path, family, kind):
    original = saved(family, num_hidden_layers=1)
    source, expected = write_source(kind, original, tmp_path), stored_tensors(original)
    assert_valid(source)
    assert_valid(source, original)
    for name, target in TARGETS.items():
        if kind.startswith("amx") and name.startswith("amx"):
            continue
        output = convert(source, target, tmp_path / name)
        assert_valid(output, source)
        found = load_state_dict(output, dtype=torch.float32)
        assert found.keys() == expected.keys()
        limit = ERRORS.get(kind, 0) + ERRORS.get(name, 0)
        for key, weight in expected.items():
            assert (found[key] - weight).norm() <= limit * weight.float().norm(), (name, key)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("mixtral", {}), ("llama4_text", {}), ("llama4_text", {"intermediate_size": 256})],
)
@pytest.mark.parametrize("target", ["block", "amx-int8"])
def test_stacked_experts_are_weighed_against_any_form(saved, tmp_path, family, settings, target):
    """Llama 4's stacks are transposed, which a square one does not show."""
    original = saved(family, False, num_hidden_layers=1, **settings)
    output = convert(original, TARGETS[target], tmp_path / "out")
    assert_valid(output, original)
    back = convert(output, "torch", tmp_path / "back", reference=original)
    assert_valid(back, output)


def test_powers_of_two_hold_mxfp4_exactly(saved, tmp_path):
    source = convert(saved("llama", num_hidden_layers=1), "mxfp4", tmp_path / "source")
    output = convert(source, {"format": "fp8", "power_of_two_scales": True}, tmp_path / "out")
    torch.testing.assert_close(load_state_dict(output), load_state_dict(source), rtol=0, atol=0)
