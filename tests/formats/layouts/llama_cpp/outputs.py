"""Converts, and opens the result with its consumers' own code."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import weighbridge


def convert(source, destination, target=None, **fields):
    fields.setdefault("validation", {"level": "weights"})
    target = {"format": "torch", **(target or {})}
    return weighbridge.convert(source, target, destination, **fields).report


def refusal(source, **fields):
    with pytest.raises(weighbridge.WeighbridgeError) as caught:
        weighbridge.plan(source, {"format": "torch", **fields.pop("target", {})}, **fields)
    return caught.value


def messages(report, code):
    return "\n".join(finding.message for finding in report.findings if finding.code == code)


def stored(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def assert_same_tensors(found, expected):
    assert sorted(found) == sorted(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (found[name], tensor))), name


@torch.no_grad()
def logits(folder, length=48):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(loading.values()), loading
    return model(torch.arange(length).mul(7).remainder(90)[None]).logits


def assert_same_logits(folder, original):
    torch.testing.assert_close(logits(folder), logits(original), rtol=1e-5, atol=1e-5)
