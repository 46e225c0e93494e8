"""Jobs with `rounding: weighted` and `compensated`."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import weighbridge
from tests.mutations.families import CAUSAL, VISION_LANGUAGE, write_family
from tests.rounding.jobs import CALIBRATION, QUICK, TEXT, codes_of, convert, hashes, stock_kl
from tests.stages.stepping import SteppedJob
from weighbridge.contract.errors import CheckpointError, RequestError, StorageError
from weighbridge.contract.parsing import parse_request
from weighbridge.contract.report import RejectedError
from weighbridge.formats.schemes.integers.scheme import Integers
from weighbridge.rounding import scratch
from weighbridge.rounding.recording import Recorder
from weighbridge.runner.texts import evaluation_text
from weighbridge.stages.protocol import Schedule

INT4 = {"format": "int4", "rounding": "compensated"}
SEEN = QUICK | {"text_uri": str(TEXT), "tokens": 500, "enforce": False}
WEIGHTS_ONLY = {"activations": "none"}


def drift(source, target, folder):
    """Returns the last block's error, which is steady on the calibration's own text."""
    report, _ = convert(source, target, folder, validation=SEEN)
    weights = next(check for check in report.checks if check.name == "weights")
    assert weights.status == "pass" or "rounding" not in target, weights.reason
    return report.generation.drift[-1].relative_error


@pytest.mark.parametrize(
    "target",
    [
        {"format": "int4"},
        {"format": "int4", "symmetric": False, "group_size": 32},
        {"format": "int8"} | WEIGHTS_ONLY,
        {"format": "nvfp4"},
        {"format": "mxfp4"},
        {"format": "fp8"} | WEIGHTS_ONLY,
        {"format": "fp8", "granularity": "block"} | WEIGHTS_ONLY,
        {"format": "fp8", "granularity": "tensor"} | WEIGHTS_ONLY,
    ],
    ids=str,
)
def test_stock_transformers_finds_calibrated_rounding_better_in_the_same_bytes(
    llama, tmp_path, target
):
    made = [convert(llama, target, tmp_path)] + [
        convert(llama, target | {"rounding": each}, tmp_path, calibration={"text_uri": str(TEXT)})
        for each in ("weighted", "compensated")
    ]
    assert len({report.output_bytes for report, _ in made}) == 1
    assert len({(folder / "config.json").read_text() for _, folder in made}) == 1
    nearest, weighted, compensated = (stock_kl(llama, folder) for _, folder in made)
    assert compensated < 0.85 * nearest
    # A random model's inputs are all alike, so `weighted` only ties where `nearest` searches well.
    may_tie = "granularity" in target or target["format"] == "nvfp4"
    assert compensated < weighted < (1.1 if may_tie else 1) * nearest
    assert made[2][0].generation.kl_mean == pytest.approx(compensated, rel=0.25)


@pytest.mark.parametrize(
    "target",
    [
        {"format": "int8"},
        {"format": "int4", "scale_search": False, "quantize_lm_head": True},
        {"format": "nvfp4", "layout": "modelopt", "activations": "static"},
        {"format": "nvfp4", "swizzled_scales": True},
        {"format": "fp8", "layout": "deepseek", "power_of_two_scales": True},
        {"format": "fp8", "layout": "modelopt", "kv_cache": True},
        {"format": "fp8", "layout": "scale-weight", "hardware": "gaudi2"},
        {
            "format": "fp8",
            "weight_backoff": 0.7,
            "skip": ["*.layers.1.mlp"],
            "max_shard_size": 30000,
        },
    ],
    ids=str,
)
def test_every_option_holds_with_compensation(llama, tmp_path, target):
    report, _ = convert(llama, target | {"rounding": "compensated"}, tmp_path, validation=SEEN)
    quantized = {each.name for each in report.tensors if not each.exact and len(each.shape) == 2}
    assert {layer.name for layer in report.calibration.layers if layer.tokens} == quantized
    assert report.generation.drift[-1].relative_error < drift(llama, target, tmp_path)


@pytest.mark.parametrize("family", sorted({*CAUSAL, *VISION_LANGUAGE} - {"gpt2"}))
def test_every_family_gains(tmp_path, family):
    source = write_family(tmp_path / "source", family)
    target = {"format": "nvfp4", "skip": ["*.dt_proj"] * (family == "mamba")}
    assert drift(source, target | {"rounding": "compensated"}, tmp_path) < 0.85 * drift(
        source, target, tmp_path
    )


def test_the_residual_stream_is_found_where_a_layer_adds_to_it(tmp_path, monkeypatch):
    found, note = set(), Recorder._note_sums

    def spy(recorder, layers, product, residual):
        note(recorder, layers, product, residual)
        found.update([layers.weights[0].name.split(".")[-2]] if layers.sums else ())

    monkeypatch.setattr(Recorder, "_note_sums", spy)
    for family, layers in (("gemma2", set()), ("llama", {"o_proj", "down_proj"})):
        convert(
            write_family(tmp_path / family, family),
            INT4 | {"format": "nvfp4"},
            tmp_path,
            validation={"level": "none"},
        )
        assert found == layers


def test_experts_are_rounded_on_their_own_tokens_and_counted(experts, tmp_path):
    report, output = convert(experts, INT4, tmp_path)
    counts = {layer.name: layer.tokens for layer in report.calibration.layers}
    of_layer = [
        count for name, count in counts.items() if "1.mlp.experts" in name and "down" in name
    ]
    assert sum(of_layer) == 2 * report.calibration.tokens == 2048
    assert stock_kl(experts, output) < 0.8 * stock_kl(
        experts, convert(experts, {"format": "int4"}, tmp_path)[1]
    )


@pytest.mark.parametrize("rounding", ["weighted", "compensated"])
def test_an_expert_that_no_token_reaches_is_rounded_plainly(tmp_path, rounding):
    source = write_family(tmp_path / "source", "qwen3_moe", num_experts=48)
    target, few = {"format": "nvfp4"}, CALIBRATION | {"tokens": 16}
    report, output = convert(source, target | {"rounding": rounding}, tmp_path, calibration=few)
    unreached = next(layer for layer in report.calibration.layers if not layer.tokens)
    assert unreached.output_error is None
    assert "little_calibration" in codes_of(report)
    ours, plain = (
        weighbridge.open_checkpoint(each).tensors
        for each in (output, convert(source, target, tmp_path)[1])
    )
    np.testing.assert_array_equal(ours[unreached.name].read(), plain[unreached.name].read())


def changed(source, folder, change):
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("rounding", ["weighted", "compensated"])
def test_dead_inputs_and_zero_weights_are_rounded_plainly(llama, tmp_path, rounding):
    def silence(tensors):
        tensors["model.layers.0.input_layernorm.weight"][:9] = 0
        tensors["model.layers.1.mlp.up_proj.weight"][:] = 0

    source = changed(llama, tmp_path / "source", silence)
    _, output = convert(source, INT4 | {"rounding": rounding}, tmp_path)
    ours, theirs = (weighbridge.open_checkpoint(each).tensors for each in (output, source))
    for name, cols in (("0.self_attn.q_proj", slice(9)), ("1.mlp.down_proj", slice(None))):
        got, wanted = (
            each[f"model.layers.{name}.weight"].read()[:, cols] for each in (ours, theirs)
        )
        assert np.linalg.norm(got - wanted) < 0.25 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    "target", [INT4, INT4 | {"rounding": "weighted"}, {"format": "mixed", "max_size": 280_000}]
)
@pytest.mark.parametrize("tensor", ["1.mlp.up_proj", "1.input_layernorm"])
def test_a_broken_source_is_named(llama, tmp_path, target, tensor):
    source = changed(
        llama,
        tmp_path / "source",
        lambda t: t[f"model.layers.{tensor}.weight"][3:4].fill_(torch.nan),
    )
    with pytest.raises(CheckpointError, match=r"layers\.1\..*NaN or Inf"):
        convert(source, target, tmp_path)


def stepped(tmp_path, source, name, target, **fields):
    return SteppedJob(tmp_path, source, tmp_path / name, target, validation=QUICK, **fields)


@pytest.mark.parametrize("model", ["llama", "experts"])
@pytest.mark.parametrize("target", [INT4, INT4 | {"rounding": "weighted"}], ids=str)
def test_the_bytes_depend_neither_on_units_nor_on_crashes_nor_on_memory(
    request, tmp_path, monkeypatch, small_tasks, model, target
):
    source, fields = request.getfixturevalue(model), {"calibration": CALIBRATION | {"tokens": 2600}}
    whole = hashes(stepped(tmp_path, source, "whole", target, **fields).finish())
    small_tasks()
    monkeypatch.setattr(scratch, "MEMORY_BYTES", 0)
    job = stepped(tmp_path, source, "parts", target, **fields).run_until("round")
    stage = Schedule.model_validate(job.results["plan"][0]).stages[0]
    assert (stage.name, len(stage.unit_bytes)) == ("round", 4)
    done = [{} for _ in stage.unit_bytes]
    for index in stage.order():
        job.unit("round", index, {"round": done})  # This attempt's result is lost.
        job.progress.clear()
        done[index] = job.unit("round", index, {"round": done})
        assert sum(job.progress) == pytest.approx(stage.unit_bytes[index], rel=0.05)
    job.results["round"] = done
    assert hashes(job.finish()) == whole
    assert not [
        path for path in job.workspace.rglob("*") if path.parent.name in ("rounded", "states")
    ]


def test_the_model_writes_its_own_text_the_same_each_time(llama, tmp_path, small_tasks):
    fields = {"calibration": {"tokens": 700}}
    first, second = (stepped(tmp_path, llama, name, INT4, **fields) for name in "ab")
    whole = hashes(first.finish())
    small_tasks()
    assert hashes(second.finish()) == whole
    record = first.report().calibration
    assert (record.sampled, record.tokens, record) == (True, 700, second.report().calibration)
    other = convert(llama, INT4, tmp_path, calibration=CALIBRATION | {"tokens": 700})[0].calibration
    assert (other.sampled, other.sha256 == record.sha256) == (False, False)


def one_code(codes, scales):
    codes[5, 7] += 1 if codes[5, 7] < 7 else -1


def one_scale(codes, scales):
    scales[3, 0] *= -1


def two_rows(codes, scales):
    codes[[0, 1]], scales[[0, 1]] = codes[[1, 0]], scales[[1, 0]]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (one_code, None),
        (one_scale, ...),
        (two_rows, ...),
        (lambda codes, scales: scales.__imul__(2), "scale_factor"),
        (lambda codes, scales: codes[8:16].fill(0), "zeroed_rows"),
    ],
)
@pytest.mark.parametrize("has_reference", [False, True])
def test_damage_after_rounding_is_found_and_named(
    llama, tmp_path, monkeypatch, damage, cause, has_reference
):
    pack, calls = Integers.pack, iter(range(100))

    def damaged(scheme, codes, scales, zeros):
        if next(calls) == 10:
            damage(codes, scales)
        return pack(scheme, codes, scales, zeros)

    monkeypatch.setattr(Integers, "pack", damaged)
    with pytest.raises(RejectedError) as raised:
        convert(llama, INT4, tmp_path, **{"reference": str(llama)} if has_reference else {})
    [failure] = [each for each in raised.value.report.findings if each.severity == "fail"]
    assert (failure.code, failure.tensor) == (
        "changed_after_rounding",
        "model.layers.1.self_attn.o_proj.weight",
    )
    assert cause in (..., failure.cause)


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_result_is_not_taken_for_damaged_when_it_is_validated_later(llama, tmp_path, format):
    def suspects(reference):
        findings = weighbridge.validate(output, reference, validation=QUICK).findings
        return {each.tensor for each in findings if each.severity != "info" and each.tensor}

    def add_noise(tensors):
        tensors[name] += tensors[name].std() * torch.randn_like(tensors[name])

    name = "model.layers.2.mlp.down_proj.weight"
    source = changed(llama, tmp_path / "source", lambda tensors: tensors[name].mul_(0.1))
    _, output = convert(source, INT4 | {"format": format}, tmp_path)  # That weight moves far.
    assert suspects(source) == set()
    assert suspects(changed(source, tmp_path / "other", add_noise)) == {name}
    (output / "weighbridge-report.json").write_text("[]")
    assert suspects(source) == {name}


def test_codes_that_are_damaged_in_the_workspace_are_not_written(llama, tmp_path):
    job = stepped(tmp_path, llama, "out", INT4, calibration=CALIBRATION).run_until("convert")
    largest = max((job.workspace / "rounded").iterdir(), key=lambda path: path.stat().st_size)
    largest.write_bytes(b"\1" + largest.read_bytes()[:-1])
    with pytest.raises(StorageError, match=r"layers\.0\..* damaged"):
        job.finish()


def test_a_limit_that_the_request_sets_on_the_weights_still_holds(llama, tmp_path):
    with pytest.raises(RejectedError, match="SQNR"):
        convert(
            llama, INT4, tmp_path, validation={"level": "weights", "gates": {"min_sqnr_db": 30}}
        )


def test_the_codes_of_a_4_bit_source_are_kept(llama, tmp_path):
    _, first = convert(llama, {"format": "int4"}, tmp_path)
    report, second = convert(first, INT4, tmp_path)
    assert report.calibration is None
    assert (first / "model.safetensors").read_bytes() == (second / "model.safetensors").read_bytes()


def test_calibrating_on_the_verdicts_text_warns(llama, tmp_path):
    as_records = tmp_path / "copy.jsonl"
    as_records.write_text(
        "".join(json.dumps({"text": part}) + "\n" for part in TEXT.read_text().split("\n\n"))
    )
    (tmp_path / "ours.txt").write_text(evaluation_text())
    for own, scored, warns in (
        (TEXT, TEXT, True),
        (TEXT, as_records, True),
        (tmp_path / "ours.txt", None, True),
        (TEXT, None, False),
        (TEXT, tmp_path / "ours.txt", False),
    ):
        fields = {
            "calibration": {"text_uri": str(own)},
            "validation": {"text_uri": scored and str(scored)},
        }
        assert (
            "calibrated_on_verdict_text" in codes_of(weighbridge.plan(llama, INT4, **fields))
        ) == warns


def test_the_plan_estimates_the_time(llama):
    seconds = [
        weighbridge.plan(llama, INT4, calibration={"tokens": n}).rounding_seconds
        for n in (100_000, 200_000)
    ]
    assert 0 < seconds[0] < seconds[1]
    assert weighbridge.plan(llama, "int4").rounding_seconds is None


def test_what_cannot_be_calibrated_is_refused_at_planning(llama, tmp_path):
    with pytest.raises(RequestError, match="not a causal language model; leave out `rounding`"):
        weighbridge.plan(write_family(tmp_path / "bert", "bert"), INT4 | {"format": "fp8"})
    with pytest.raises(RequestError, match="drop `scale_search`"):
        weighbridge.plan(llama, INT4 | {"rounding": "weighted", "scale_search": False})


def test_the_default_rounding_is_left_out_for_older_releases():
    request = parse_request({"source": ".", "target": {"format": "fp8", "rounding": "nearest"}})
    assert "rounding" not in request.model_dump()["target"]
