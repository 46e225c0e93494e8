"""The `mixed` target."""

import json
import re

import pytest

import weighbridge
from tests.rounding.jobs import CALIBRATION, QUICK, codes_of, convert, hashes, stock_kl
from tests.rounding.test_rounding_jobs import changed
from tests.stages.stepping import SteppedJob
from weighbridge.contract.errors import RequestError
from weighbridge.stages import sections

MIXED = {"format": "mixed", "low": "int4"}


def size_at(source, share, low="int4"):
    ends = ({"format": low}, {"format": "mixed", "low": low, "keep_high": ["*"]})
    least, most = (weighbridge.plan(source, end).output_bytes for end in ends)
    return int(least + share * (most - least))


def high_of(report):
    return {group.name for group in report.mix.groups if group.high}


@pytest.mark.parametrize("low", ["int4", "nvfp4"])
@pytest.mark.parametrize("rounding", ["nearest", "weighted", "compensated"])
def test_a_size_is_filled_and_never_passed(llama, tmp_path, low, rounding):
    limit = size_at(llama, 0.5, low)
    target = MIXED | {"low": low, "rounding": rounding, "max_shard_size": 60_000}
    report, output = convert(llama, target | {"max_size": limit}, tmp_path)
    files = [file.stat().st_size for file in output.glob("*.safetensors")]
    assert len(files) > 2
    assert 0.98 * limit <= sum(files) == report.output_bytes <= limit
    ends = (target | {"keep_high": ["*"]}, {"format": low, "rounding": rounding})
    best, worst = (stock_kl(llama, convert(llama, end, tmp_path)[1]) for end in ends)
    assert best < stock_kl(llama, output) < (best + worst) / 2
    stored = {each.name: each.encoding for each in report.tensors}
    is_high = stored["model.layers.1.mlp.up_proj.weight"] == report.mix.high
    assert is_high == ("layers.1.mlp.gate_up_proj" in high_of(report))
    sizes, estimates = zip(
        *((each.output_bytes, each.kl_mean) for each in report.mix.curve), strict=True
    )
    assert (sizes, estimates) == (tuple(sorted(sizes)), tuple(sorted(estimates, reverse=True)))


def test_the_estimates_are_the_kl_that_each_group_causes(llama, tmp_path):
    target = MIXED | {"max_size": size_at(llama, 0.5), "rounding": "weighted"}
    groups = convert(llama, target, tmp_path, validation={"level": "none"})[0].mix.groups
    estimates = {group.name: group.kl_saved for group in groups}
    on_same_text = QUICK | {"text_uri": CALIBRATION["text_uri"], "tokens": 1024}
    for name in ("layers.0.mlp.down_proj", "layers.2.self_attn.o_proj"):
        alone = {"format": "int4", "rounding": "weighted", "skip": [f"re:(?!model.{name})"]}
        measured = convert(llama, alone, tmp_path, validation=on_same_text)[0].generation.kl_mean
        assert 0.5 < estimates[name] / measured < 2


def test_a_layer_that_matters_little_stays_low(llama, tmp_path):
    source = changed(
        llama, tmp_path / "source", lambda t: t["model.layers.1.mlp.down_proj.weight"].mul_(1e-3)
    )
    report, _ = convert(source, MIXED | {"max_size": size_at(source, 0.8)}, tmp_path)
    assert {"layers.1.mlp.gate_up_proj", "layers.1.mlp.down_proj"}.isdisjoint(high_of(report))


def test_too_small_a_size_is_refused_with_one_that_works(llama, tmp_path):
    target = MIXED | {"keep_high": ["*.layers.0.self_attn.q_proj"]}
    with pytest.raises(RequestError) as raised:
        weighbridge.plan(llama, target | {"max_size": "1kB"})
    assert raised.value.code == "budget_too_small"
    least = int(re.search(r"set it to (\d+)", raised.value.message)[1])
    with pytest.raises(RequestError, match="too few"):
        weighbridge.plan(llama, target | {"max_size": least - 1})
    report, _ = convert(llama, target | {"max_size": least}, tmp_path)
    assert (report.output_bytes, high_of(report)) == (least, {"layers.0.self_attn.qkv_proj"})


@pytest.mark.parametrize("rounding", ["nearest", "compensated"])
def test_max_kl_ends_within_its_limit_as_the_verdict_measures_it(llama, tmp_path, rounding):
    target = {"rounding": rounding}
    limit = convert(llama, target | {"format": "int4"}, tmp_path)[0].generation.kl_mean / 3
    report, _ = convert(llama, MIXED | target | {"max_kl": limit}, tmp_path)
    assert limit / 2 < report.generation.kl_mean <= limit
    assert report.output_bytes < size_at(llama, 1)
    tried = {each.output_bytes: each.kl_mean for each in report.mix.trials}
    assert tried[report.output_bytes] == pytest.approx(report.generation.kl_mean, rel=1e-6)
    assert next(gate.fail_at for gate in report.gates if gate.name == "max_kl_mean") == limit


def test_a_mix_that_misses_max_kl_is_upgraded(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("weighbridge.stages.mixing._COMPENSATED_SHARE", 0.01)
    target = {"rounding": "compensated"}
    limit = convert(llama, target | {"format": "int4"}, tmp_path)[0].generation.kl_mean / 2
    report, _ = convert(llama, MIXED | target | {"max_kl": limit}, tmp_path)
    assert report.generation.kl_mean <= limit < report.mix.trials[0].kl_mean


def test_too_small_a_kl_is_refused_with_one_that_works(llama, tmp_path):
    with pytest.raises(RequestError) as raised:
        convert(llama, MIXED | {"max_kl": 1e-12}, tmp_path)
    assert raised.value.code == "budget_too_small"
    least = float(re.search(r"set it to (\S+)", raised.value.message)[1])
    assert convert(llama, MIXED | {"max_kl": least}, tmp_path)[0].generation.kl_mean <= least


def test_with_no_budget_only_routed_experts_are_low(experts, llama, tmp_path):
    report, output = convert(experts, MIXED, tmp_path)
    low = {each.name for each in report.tensors if each.encoding.startswith("int4")}
    assert low == {each.name for each in report.tensors if ".experts." in each.name}
    assert stock_kl(experts, output) == pytest.approx(report.generation.kl_mean, rel=0.25)
    assert (report.calibration, report.mix.curve) == (None, [])
    assert "rounding_planned" in codes_of(weighbridge.plan(llama, MIXED))


def test_experts_of_all_layers_are_alike_only_for_transformers(experts, tmp_path):
    target = MIXED | {"max_size": size_at(experts, 0.55)}
    for runtime, status, formats in ((None, "misreads", 2), ("transformers", "loads", 1)):
        report, _ = convert(experts, target, tmp_path, runtime=runtime)
        assert (
            len({each.encoding for each in report.tensors if ".experts." in each.name}) == formats
        )
        assert {each.name: each.status for each in report.runtimes}["transformers"] == status


def test_a_runtime_must_load_whatever_a_budget_may_give(experts):
    """All high would load, but transformers misreads experts in NVFP4."""
    target = {"format": "mixed", "max_kl": 0.01}
    plan = weighbridge.plan(experts, target, runtime="transformers")
    assert "`low: int4` was chosen" in "".join(finding.message for finding in plan.findings)
    with pytest.raises(RequestError, match="NVFP4 experts"):
        weighbridge.plan(experts, target | {"low": "nvfp4"}, runtime="transformers")


def test_gates_follow_the_mix_also_when_it_is_validated_later(llama, tmp_path):
    def limit(report):
        return next(gate.warn_at for gate in report.gates if gate.name == "max_kl_mean")

    made = [
        convert(llama, MIXED | {"max_size": size_at(llama, share)}, tmp_path)
        for share in (0.2, 0.8)
    ]
    assert 0.08 < limit(made[1][0]) < 0.25 < limit(made[0][0]) < 0.5
    again = weighbridge.validate(made[1][1], llama, validation=QUICK)
    assert (limit(again), again.verdict) == (limit(made[1][0]), made[1][0].verdict)
    groups = json.loads((made[1][1] / "config.json").read_text())["quantization_config"][
        "config_groups"
    ]
    assert "Linear" not in [target for group in groups.values() for target in group["targets"]]


def test_another_version_plans_the_measured_mix_again(llama, tmp_path, monkeypatch):
    target, fields = (
        MIXED | {"max_size": size_at(llama, 0.4)},
        {"calibration": CALIBRATION, "validation": QUICK},
    )
    first, second = (SteppedJob(tmp_path, llama, tmp_path / n, target, **fields) for n in "ab")
    whole = hashes(first.finish())
    second.run_until("convert")
    monkeypatch.setattr(sections, "CODE_HASH", "another")
    assert hashes(second.finish()) == whole


@pytest.mark.parametrize(
    ("options", "fields", "message"),
    [
        ({"max_size": 1, "max_kl": 1}, {}, "one of `max_size` and `max_kl`"),
        ({"high": "fp8"}, {}, "goes with `high: int8`"),
        ({"keep_high": ["nothing"]}, {}, "target.keep_high: 'nothing' matches no module"),
        ({"max_kl": 0.1}, {"validation": {"level": "weights"}}, "`max_kl` needs the model run"),
        ({}, {"calibration": {"tokens": 100}}, "calibration: only"),
    ],
)
def test_options_that_do_not_go_together_are_refused(llama, options, fields, message):
    with pytest.raises(RequestError, match=message):
        weighbridge.plan(llama, MIXED | options, **fields)
