"""A report says what was checked, and claims no more."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import weighbridge
from tests.models import write_llama
from tests.mutations.families import write_family
from tests.quality.editing import QUICK, WEIGHTS, complaints, report_of, statuses
from weighbridge.quality.checks import CHECK_NAMES

pytestmark = pytest.mark.filterwarnings("ignore")


def not_run(report):
    return [name for name, status in statuses(report).items() if status == "not_run"]


@pytest.mark.parametrize(
    ("level", "has_tokenizer", "left_out"),
    [
        ("auto", True, []),
        ("auto", False, ["tokenizer", "loading", "model"]),
        ("weights", True, ["loading", "model"]),
        ("none", True, list(CHECK_NAMES)),
    ],
)
def test_every_check_is_reported_with_a_reason(tmp_path, level, has_tokenizer, left_out):
    source = write_llama(tmp_path / "source", tokenizer=has_tokenizer)
    report = report_of(source, "fp8", QUICK | {"level": level})
    assert list(statuses(report)) == list(CHECK_NAMES) and not_run(report) == left_out
    assert all(check.reason for check in report.checks)
    assert ("files were run" in report.scope) == (not left_out)


@pytest.mark.parametrize(
    ("level", "gate", "expected", "cure"),
    [
        ("auto", "max_kl_mean", "fail", "has no tokenizer. Mend that"),
        ("weights", "max_kl_mean", "warn", "use `auto`"),
        ("none", "min_sqnr_db", "warn", "use `auto`"),
    ],
)
def test_a_gate_that_cannot_be_measured_is_never_dropped(tmp_path, level, gate, expected, cure):
    report = report_of(
        write_llama(tmp_path / "source"), "fp8", {"level": level, "gates": {gate: 1}}
    )
    assert complaints(report) == {(expected, "gate_not_measured")}
    assert gate in report.findings[0].message and cure in report.findings[0].message
    assert (tmp_path / "out/config.json").exists() == (expected == "warn")


@pytest.mark.parametrize(
    ("family", "gate", "other"),
    [("bert", "max_kl_mean", "min_cosine"), ("llama", "min_cosine", "max_kl_mean")],
)
def test_a_gate_of_another_kind_of_model_rejects_and_names_the_right_one(
    tmp_path, family, gate, other
):
    report = report_of(
        write_family(tmp_path / "source", family), "torch", QUICK | {"gates": {gate: 0.5}}
    )
    assert (
        complaints(report) == {("fail", "gate_not_measured")}
        and other in report.findings[0].message
    )


def test_a_gate_needs_a_reference_but_exact_weights_meet_it(tmp_path):
    source, validation = write_llama(tmp_path / "source"), WEIGHTS | {"gates": {"min_sqnr_db": 90}}
    assert (
        "set `reference`" in weighbridge.validate(source, validation=validation).findings[0].message
    )
    assert weighbridge.validate(source, source, validation=validation).verdict == "pass"


@pytest.mark.parametrize(
    "fault",
    [
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("Invalid buffer size: 12.00 GB"),
        RuntimeError("Error loading shared library libgomp.so.1"),
        RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED for a matrix of size 4"),
        RuntimeError("can't start new thread"),
        OSError(5, "Input/output error"),
        TypeError("a slip of ours"),
    ],
    ids=str,
)
@pytest.mark.parametrize("calls_before", [0, 3, 5], ids=["reference", "candidate", "samples"])
def test_a_fault_of_ours_or_of_the_machine_fails_the_job(
    tmp_path, monkeypatch, fault, calls_before
):
    source, mlp = (
        write_llama(tmp_path / "source", tokenizer=True),
        transformers.models.llama.modeling_llama.LlamaMLP,
    )
    forward, calls = mlp.forward, iter(range(calls_before))

    def failing(module, states):
        if next(calls, None) is None:
            raise fault
        return forward(module, states)

    monkeypatch.setattr(mlp, "forward", failing)
    with pytest.raises(weighbridge.WeighbridgeError, match="retry the job") as raised:
        weighbridge.convert(source, "fp8", tmp_path / "out", validation={"tokens": 64})
    assert (raised.value.code, raised.value.retryable) == ("run_failed", True)
    assert not (tmp_path / "out/config.json").exists()


def test_calls_from_threads_agree_and_leave_the_libraries_as_they_were(tmp_path):
    source = write_llama(tmp_path / "source", tied=True, tokenizer=True)

    def state():
        logging = transformers.logging
        return (
            transformers.PreTrainedModel.tie_weights,
            torch.nn.Module.register_parameter,
            torch.get_default_dtype(),
            torch.get_num_threads(),
            torch.is_grad_enabled(),
            torch.random.get_rng_state().tolist(),
            logging.get_verbosity(),
            logging.is_progress_bar_enabled(),
        )

    def convert(name):
        together.wait()
        return weighbridge.convert(source, "fp8", tmp_path / name, validation=QUICK).report

    threads, together = torch.get_num_threads(), threading.Barrier(1)
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(3)
    try:
        before, alone, together = state(), convert("alone"), threading.Barrier(4)
        with ThreadPoolExecutor(4) as pool:
            reports = list(pool.map(convert, "abcdefgh"))
        assert state() == before
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(threads)
    assert alone.generation and all(report.checks == alone.checks for report in reports)
    assert [r.generation.kl_mean for r in reports] == pytest.approx(
        [alone.generation.kl_mean] * 8, rel=0.05
    )
