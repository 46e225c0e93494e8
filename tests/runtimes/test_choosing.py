"""The `runtime` field chooses options that were left out, or refuses with the nearest target."""

import json

import pytest

import weighbridge
from tests.formats.tiny import codes_of, read_config
from weighbridge.contract.errors import RequestError
from weighbridge.contract.parsing import parse_request

FP8, NVFP4 = {"format": "fp8"}, {"format": "nvfp4"}


@pytest.mark.parametrize(
    ("name", "runtime", "target", "chosen"),
    [
        ("qwen3_moe", "vllm", FP8, None),
        ("qwen3_moe", "vllm", FP8 | {"activations": "static"}, "`granularity: tensor`"),
        ("qwen3_moe", "sglang", FP8 | {"granularity": "tensor"}, "`activations: static`"),
        ("qwen3_moe", "transformers", FP8 | {"granularity": "block"}, "`layout: deepseek`"),
        ("qwen3_moe", "sglang", {"format": "int8"}, "`activations: none`"),
        ("deepseek_v3", "sglang", NVFP4, "`layout: modelopt`"),
        ("qwen3", "tensorrt-llm", NVFP4, "`layout: modelopt`"),
    ],
    ids=str,
)
def test_options_that_were_left_out_are_chosen(model, name, runtime, target, chosen):
    plan = weighbridge.plan(model(name), target, runtime=runtime)
    notes = [
        each.message.partition(" was")[0] for each in plan.findings if each.code == "options_chosen"
    ]
    assert notes == ([chosen] if chosen else [])
    assert next(each.status for each in plan.runtimes if each.name == runtime) == "loads"
    assert not codes_of(plan.findings)


@pytest.mark.parametrize(
    ("name", "runtime", "target", "nearest"),
    [
        ("qwen3_moe", "vllm", FP8 | {"activations": "none"}, FP8),
        (
            "qwen3_moe",
            "vllm",
            FP8 | {"activations": "static", "granularity": "channel"},
            FP8 | {"activations": "static", "granularity": "tensor"},
        ),
        (
            "llama+ragged",
            "vllm",
            FP8 | {"layout": "deepseek", "max_shard_size": 10**9},
            FP8 | {"max_shard_size": 10**9},
        ),
        ("qwen3_next", "vllm", FP8 | {"quantize_lm_head": True}, FP8),
        ("qwen3_moe", "transformers", NVFP4, {"format": "int4"}),
        ("qwen3", "vllm", {"format": "amx"}, FP8),
        ("mamba", "vllm", FP8, None),
        ("FluxTransformer2DModel", "sglang", FP8, None),
    ],
    ids=str,
)
def test_a_misfit_is_refused_with_the_nearest_target(model, name, runtime, target, nearest):
    with pytest.raises(RequestError) as raised:
        weighbridge.plan(model(name), target, runtime=runtime)
    assert raised.value.code == "unfit_for_runtime"
    advised = raised.value.message.partition("it loads is ")[2]
    assert (json.loads(advised) if advised else None) == nearest
    assert nearest or "leave `runtime` out" in raised.value.message


def test_a_refusal_names_what_no_choice_would_mend(model):
    target = FP8 | {"activations": "static", "kv_cache": True}
    with pytest.raises(RequestError, match="drop `kv_cache`"):
        weighbridge.plan(model("qwen3_moe"), target, runtime="sglang")


def test_a_job_runs_with_the_chosen_options_and_records_them(model, tmp_path):
    target, validation = FP8 | {"granularity": "tensor"}, {"tokens": 64, "prompts": []}
    result = weighbridge.convert(
        model("qwen3_moe"), target, tmp_path, runtime="vllm", validation=validation
    )
    assert result.report.verdict != "fail"
    [group] = read_config(tmp_path)["quantization_config"]["config_groups"].values()
    assert group["input_activations"]["dynamic"] is False
    request = json.loads((tmp_path / "weighbridge-manifest.json").read_text())["request"]
    assert (request["runtime"], request["target"]["activations"]) == ("vllm", "static")


def test_a_request_that_is_sent_again_leaves_out_the_same_options():
    fields = {"source": "/", "target": FP8 | {"granularity": "tensor"}}
    assert parse_request(fields | {"runtime": "vllm"}).model_dump()["target"] == fields["target"]
    assert parse_request(fields).model_dump()["target"]["activations"] == "dynamic"
