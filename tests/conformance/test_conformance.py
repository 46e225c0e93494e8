"""The part of the conformance suite that every test run has time for."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import weighbridge
from tests.conformance import environments, targets
from tests.conformance.cases import LIMITS, hear, hear_for_runtime
from tests.conformance.models import write_model
from tests.conformance.parameters import Output
from tests.conformance.run import JUDGED, RECORD, described_runtimes
from weighbridge.runtimes.table import table

pytestmark = pytest.mark.timeout(900)  # The first test installs the runtimes.
SKIP = {"skip": ["*.layers.1"]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("conformance")
    return lambda name: root / name if (root / name).exists() else write_model(root / name, name)


def assert_agreement(hearings, statuses):
    assert [str(each) for each in hearings if each.faults] == []
    assert [each.outcome.status for each in hearings] == statuses.split()


def test_the_table_and_its_record_are_of_the_installed_runtimes():
    record = json.loads(RECORD.read_text())
    for name, (version, classes) in described_runtimes().items():
        assert (table().runtimes[name]["version"], record[name]["classes"].split()) == (
            version,
            classes,
        )


@pytest.mark.parametrize(
    ("name", "target", "statuses"),
    [
        ("llama+ragged", {"format": "fp8"}, "loads loads loads"),
        ("llama+ragged", {"format": "int4"}, "loads loads loads"),
        ("llama+ragged", {"format": "fp8", "granularity": "block"}, "refuses refuses loads"),
        ("llama", {"format": "fp8", "layout": "deepseek"}, "loads misreads loads"),
        (
            "llama",
            {"format": "fp8", "layout": "modelopt", "kv_cache": True},
            "loads loads misreads",
        ),
        ("mixtral", {"format": "fp8"} | SKIP, "loads loads loads"),
        ("mixtral", {"format": "fp8", "activations": "static"}, "refuses refuses loads"),
        ("mixtral", {"format": "nvfp4"}, "loads loads misreads"),
        ("mixtral", {"format": "int8"}, "loads refuses refuses"),
        ("qwen3_5", {"format": "fp8", "quantize_lm_head": True}, "loads loads loads"),
        ("deepseek_v3", {"format": "nvfp4", "layout": "modelopt"} | SKIP, "loads loads refuses"),
        ("deepseek_v32", {"format": "int4"}, "loads loads loads"),
        ("llama", {"format": "mixed", "max_size": 1}, "loads loads loads"),
        ("llama", {"format": "int4", "rounding": "compensated"}, "loads loads loads"),
        ("qwen3_moe", {"format": "mixed", "low": "int4"}, "loads loads loads"),
        ("gpt_oss", {"format": "mxfp4"}, "loads loads loads"),
        ("gemma4+experts", {"format": "fp8"}, "loads loads misreads"),
        ("deepseek_v3+draft", {"format": "nvfp4", "layout": "modelopt"}, "loads loads refuses"),
        ("t5", {"format": "nvfp4"}, "refuses refuses loads"),
    ],
    ids=str,
)
def test_runtimes_do_what_the_table_says(model, name, target, statuses):
    assert_agreement(hear(model(name), target, JUDGED), statuses)


@pytest.mark.parametrize("activations", ["static", "none"])
def test_what_is_chosen_or_advised_for_a_runtime_loads(model, activations):
    target = {"format": "fp8", "activations": activations}
    assert_agreement(hear_for_runtime(model("mixtral"), target, "vllm"), "loads")


def test_the_examples_of_the_manual_are_served(model):
    examples = targets.of_the_manual()
    assert len(examples) > 5
    for name in ("qwen3", "qwen3_moe"):
        for target, runtime in examples:
            if not target.get("packed") and target.get("tp", 1) < 3:
                plan = weighbridge.plan(model(name), target, runtime=runtime)
                assert "loads" in [each.status for each in plan.runtimes[:2]], target


def _drop(tensors, name):
    del tensors[name]


def _reverse(tensors, name):
    tensors[name] = tensors[name].flip(0)


def _spoil_second_rank(tensors, name):
    tensors[name][len(tensors[name]) // 2 :] *= 2


@pytest.mark.parametrize("kind", ["fp8", "int4"])
@pytest.mark.parametrize(
    ("damage", "ranks"), [(_drop, [0, 1]), (_reverse, [0, 1]), (_spoil_second_rank, [1])]
)
def test_the_judge_sees_wrong_scales(model, tmp_path, kind, damage, ranks):
    source = model("mixtral")
    weighbridge.convert(source, kind, tmp_path, validation={"level": "none"})
    tensors = {
        name: torch.clone(t) for name, t in load_file(tmp_path / "model.safetensors").items()
    }
    damage(tensors, "model.layers.1.block_sparse_moe.experts.2.w3.weight_scale")
    save_file(tensors, tmp_path / "model.safetensors")
    output = Output(source, tmp_path, LIMITS[kind], "")
    statuses = [environments.judge("vllm", output, 2, rank).status for rank in (0, 1)]
    assert statuses == ["misreads" if rank in ranks else "loads" for rank in (0, 1)]
