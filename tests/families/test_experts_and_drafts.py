import pytest
import torch

import weighbridge
from tests.conformance.models import write_model
from tests.families.releases import rewrite
from tests.formats import tiny
from tests.formats.layouts.llama_cpp.outputs import messages
from weighbridge.torch import load_state_dict

STACKED = ["gemma4+experts", "gpt_oss", "granitemoe", "hy_v4", "mistral3+small4", "step3p7"]


@pytest.mark.parametrize("name", STACKED)
def test_single_experts_run_as_their_stacks_do(name, tmp_path):
    """The tiny models' experts are square, so a wrong way round would fit."""
    source = write_model(tmp_path / "source", name)
    skipped = {"format": "int8", "activations": "none", "skip": ["*.experts"]}
    result = tiny.convert(source, skipped, tmp_path / "out")
    assert any(".experts.1." in each for each in tiny.stored_tensors(result))
    assert tiny.distance(*(tiny.logits(tiny.our_model(each)) for each in (result, source))) < 0.05


def test_square_stacks_are_split_as_their_class_holds_them(tmp_path):
    source = write_model(tmp_path / "source", "step3p7")
    stack = tiny.stored_tensors(source)["model.layers.1.moe.up_proj.weight"]
    result = tiny.convert(source, {"format": "fp8", "skip": ["*.experts"]}, tmp_path / "out")
    assert stack.shape[1] == stack.shape[2]
    assert torch.equal(
        load_state_dict(result)["model.layers.1.moe.experts.2.up_proj.weight"], stack[2]
    )


def test_the_stacks_of_a_class_that_is_not_known_are_not_guessed_at(tmp_path):
    source = write_model(tmp_path, "qwen3_moe+stacked")
    rewrite(source, lambda *_: None, model_type="tomorrow_moe")
    with pytest.raises(weighbridge.WeighbridgeError, match="stacks the experts of a tomorrow_moe"):
        weighbridge.plan(source, "fp8")


STATIC = {"format": "fp8", "granularity": "tensor", "activations": "static", "kv_cache": True}
TARGETS = [
    STATIC,
    {"format": "fp8", "quantize_lm_head": True},
    {"format": "nvfp4", "activations": "static"},
    {"format": "int4", "rounding": "compensated"},
    {"format": "mixed", "max_kl": 10},
    {"format": "mxfp4"},
    {"format": "torch"},
]


@pytest.fixture(scope="module", params=["glm4_moe+draft", "qwen3_5_moe+draft"])
def drafting(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("draft"), request.param)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_a_draft_layer_is_converted_and_said_not_to_have_run(target, drafting, tmp_path):
    runs = {"static", "compensated", "mixed"} & {*target.values()}
    fields = {"calibration": {"tokens": 128}} if runs else {}
    validation = {"tokens": 32, "prompts": [], "enforce": False}
    report = weighbridge.convert(drafting, target, tmp_path, validation=validation, **fields).report
    assert "but not run" in messages(report, "drafts_not_run")
    assert "not_calibrated" not in tiny.codes_of(report.findings)
    assert {check.name: check.status for check in report.checks}["weights"] == "pass"
    stored = [
        name for name in tiny.stored_tensors(tmp_path) if "mtp." in name or "layers.2." in name
    ]
    scaled = {name.split(".")[-2] for name in stored if name.endswith("weight_scale")}
    assert ("o_proj" in scaled) == (target["format"] != "torch")
    assert not scaled & {"eh_proj", "fc", "head"} and not any("k_scale" in name for name in stored)
