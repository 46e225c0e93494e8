"""What plans and reports say of runtimes. The conformance suite holds that to the runtimes."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest

import weighbridge
from tests.conformance.run import RECORD
from tests.formats.tiny import WEIGHTS_ONLY, codes_of
from tests.quality.editing import edit_json
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.report import RejectedError
from weighbridge.families.catalog import FAMILIES
from weighbridge.families.class_facts import facts_of_family
from weighbridge.runtimes.table import table

DEEPSEEK = {"format": "fp8", "layout": "deepseek"}
BRIEF = {"tokens": 128, "prompts": []}


def answers(document):
    return {each.name: each for each in document.runtimes}


def test_rules_name_only_what_exists():
    of_other_tools = {"gguf", "gguf-blocks", "gptq", "awq", "bitsandbytes", "mixed", "no-config"}
    of_other_tools |= {"comfy", "mxfp8", "mistral", "no-family", "own-code", "untried-mix"}
    traits = {
        *" ".join(json.loads(RECORD.read_text())["forms"]).split(),
        *of_other_tools,
        "float16",
    }
    for rule in table().rules:
        assert set(rule.runtimes.split()) <= table().runtimes.keys()
        assert set(rule.when.replace("!", "").replace("|", " ").split()) <= traits, rule
        for family in rule.families.removeprefix("!").split():
            assert family in FAMILIES or facts_of_family(family), family
        assert rule.finding is None or FindingCode(rule.finding)
        assert rule.finding or rule.status != "misreads"


@pytest.mark.parametrize(
    ("name", "target", "warnings"),
    [
        ("llama+ragged", "fp8", set()),
        ("llama+ragged", "nvfp4", set()),
        ("llama+ragged", {"format": "fp8", "granularity": "block"}, {"vllm_refuses"}),
        ("llama", DEEPSEEK, {"sglang_misreads"}),
        ("ministral3", DEEPSEEK, {"sglang_misreads"}),
        ("qwen3", DEEPSEEK, set()),
        ("qwen3", DEEPSEEK | {"quantize_lm_head": True}, {"quantized_head", "sglang_misreads"}),
        ("qwen3", {"format": "fp8", "layout": "modelopt"}, {"transformers_misreads"}),
        ("qwen3", {"format": "fp8", "layout": "scale-weight"}, {"no_runtime"}),
        ("qwen3", {"format": "torch", "container": "pt"}, set()),
        ("qwen3_moe", {"format": "fp8", "activations": "static"}, {"vllm_refuses"}),
        ("falcon_h1+ragged", DEEPSEEK, {"vllm_refuses", "transformers_refuses", "no_runtime"}),
        ("bloom", "nvfp4", {"vllm_refuses"}),
        ("FluxTransformer2DModel", "fp8", {"no_runtime"}),
        ("FluxTransformer2DModel", "torch", set()),
    ],
)
def test_warnings(model, name, target, warnings):
    assert codes_of(weighbridge.plan(model(name), target).findings) == warnings


def test_the_faults_of_other_runtimes_are_notes(model):
    plan = weighbridge.plan(model("llama"), DEEPSEEK, runtime="vllm")
    assert not codes_of(plan.findings)
    assert "sglang_misreads" in codes_of(plan.findings, "info")


def test_only_what_the_suite_built_is_tested(model, tmp_path):
    def bases(source, target):
        return [each.basis for each in weighbridge.plan(source, target).runtimes]

    assert bases(model("gemma"), "int4") == ["tested", "tested", "read", "tested"]
    assert set(bases(model("gemma"), {"format": "int4", "group_size": 32})) == {"read"}
    assert set(bases(model("gemma"), {"format": "nvfp4", "swizzled_scales": True})) == {"read"}
    other = shutil.copytree(model("qwen2"), tmp_path / "other")
    edit_json(other / "config.json", architectures=["Qwen2ForRewardModel"])
    assert set(bases(other, "fp8")) == {"read"}
    own_code = {"model_type": "derived", "auto_map": {"AutoConfig": "a.B"}}
    edit_json(other / "config.json", architectures=["Qwen2ForCausalLM"], **own_code)
    vllm = answers(weighbridge.plan(other, "fp8"))["vllm"]
    assert (vllm.basis, vllm.snippet.split()[-1]) == ("read", "--trust-remote-code")
    edit_json(other / "config.json", model_type=None)
    assert {each.status for each in weighbridge.plan(other, "fp8").runtimes} == {"refuses"}
    edit_json(other / "config.json", architectures=["NovelForCausalLM"], model_type="novel")
    plan = weighbridge.plan(other, "fp8")
    assert {(each.status, each.snippet) for each in plan.runtimes} == {("unknown", None)}


def test_a_report_repeats_its_plan_and_a_validation_agrees(model, tmp_path):
    source, output = model("qwen3_moe"), tmp_path / "out"
    plan = weighbridge.plan(source, "nvfp4", destination=output)
    report = weighbridge.convert(source, "nvfp4", output, validation=WEIGHTS_ONLY).report
    assert report.runtimes == plan.runtimes
    validated = weighbridge.validate(output, validation=WEIGHTS_ONLY)
    assert validated.runtimes == [e.model_copy(update={"basis": "read"}) for e in plan.runtimes]
    assert [each.status for each in plan.runtimes] == ["loads", "loads", "refuses", "misreads"]
    for runtime, verdict in {
        "vllm": "pass",
        "tensorrt-llm": "fail",
        "transformers": "fail",
    }.items():
        report = weighbridge.validate(output, runtime=runtime, validation=WEIGHTS_ONLY)
        assert report.verdict == verdict
        assert ("unfit_for_runtime" in codes_of(report.findings, "fail")) == (verdict == "fail")
        assert report.checks[1].status == "pass"


@pytest.mark.parametrize(
    "target",
    [
        {"format": "torch", "container": "pt"},
        {"format": "amx", "tp": 2, "quantize": "int8"},
        {"format": "amx", "layout": "tensors"},
        {"format": "fp8", "layout": "modelopt", "kv_cache": True},
        {"format": "int4", "symmetric": False},
        DEEPSEEK | {"skip": ["*.layers.0"]},
    ],
    ids=str,
)
def test_a_stored_result_gets_the_answers_that_its_plan_did(model, tmp_path, target):
    fields = {"validation": WEIGHTS_ONLY}
    planned = weighbridge.convert(model("qwen3_moe"), target, tmp_path, **fields).report.runtimes
    stored = weighbridge.validate(tmp_path, **fields).runtimes
    assert [(e.status, e.snippet) for e in stored] == [(e.status, e.snippet) for e in planned]


def test_what_the_checks_find_overrules_the_table(model, tmp_path):
    weighbridge.convert(model("qwen3"), "fp8", tmp_path, validation=WEIGHTS_ONLY)
    (tmp_path / "weighbridge-manifest.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    declared = config["quantization_config"] | {"quantization_status": "frozen"}
    edit_json(tmp_path / "config.json", quantization_config=declared)
    report = weighbridge.validate(tmp_path, runtime="transformers", validation=WEIGHTS_ONLY)
    assert (report.verdict, answers(report)["transformers"].status) == ("fail", "misreads")
    assert weighbridge.validate(tmp_path, runtime="vllm", validation=WEIGHTS_ONLY).verdict == "pass"


def test_a_snippet_runs_as_printed_whatever_the_folder_is_called(model, tmp_path):
    output = tmp_path / 'it\'s "$(a)" {b}'
    report = weighbridge.convert(model("t5"), "nvfp4", output, validation=BRIEF).report
    assert not codes_of(report.findings) & {"transformers_refuses", "no_runtime"}
    subprocess.run([sys.executable, "-c", answers(report)["transformers"].snippet], check=True)
    shutil.rmtree(output)
    plan = weighbridge.plan(model("qwen3"), "fp8", destination=output)
    assert shlex.split(answers(plan)["vllm"].snippet) == ["vllm", "serve", str(output)]


def test_no_text_of_a_config_becomes_code(model, tmp_path):
    source = shutil.copytree(model("qwen3"), tmp_path / "source")
    edit_json(source / "config.json", architectures=["{tensor};import os#ForCausalLM"])
    plan = weighbridge.plan(source, "fp8")
    assert "import os" not in answers(plan)["transformers"].snippet


@pytest.mark.parametrize(
    ("name", "target", "runtime"),
    [
        ("qwen3", "mxfp4", "vllm"),
        ("qwen3_moe", {"format": "nvfp4", "layout": "modelopt"}, "sglang"),
    ],
)
def test_inputs_that_a_runtime_rounds_are_weighed_too(model, tmp_path, name, target, runtime):
    def report(folder, **fields):
        return weighbridge.convert(model(name), target, tmp_path / folder, **fields).report

    told, weighed = report("a", validation=BRIEF), report("b", validation=BRIEF, runtime=runtime)
    assert "runtime_rounds_inputs" in codes_of(told.findings, "info")
    assert told.with_rounded_inputs is None
    plain, rounded = weighed.generation.kl_mean, weighed.with_rounded_inputs.kl_mean
    assert told.generation.kl_mean == plain < rounded / 1.02
    with pytest.raises(RejectedError, match="rounds the inputs too"):
        report(
            "c",
            validation=BRIEF | {"gates": {"max_kl_mean": (plain + rounded) / 2}},
            runtime=runtime,
        )
