"""Scores a model again as a runtime runs it that rounds inputs although no config asks it to."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.checkpoint.encoding import Tolerance
from weighbridge.checkpoint.views import RowRange
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, Severity, finding
from weighbridge.contract.gates import GATES
from weighbridge.contract.report import Generation
from weighbridge.contract.request import JobRequest
from weighbridge.formats.registry import UNASKED_INPUTS
from weighbridge.quality.gates import judge
from weighbridge.quality.model_run import Shelves, run_briefly
from weighbridge.runner.texts import Text


def weigh_with_rounded_inputs(
    reference: Checkpoint,
    candidate: Checkpoint,
    texts: Sequence[Text],
    request: JobRequest,
    shelves: Shelves,
    tolerance: Tolerance,
) -> tuple[Generation | None, list[Finding]]:
    """Takes `with_rounded_inputs`' result. Returns the figures, and a finding on them.

    Only some GPUs round so, and the request does not name its GPU. So only its own gates fail.
    """
    run = run_briefly(reference, candidate, texts, request, shelves)
    if run.measurement is None:
        return None, list(run.findings)
    figures, limits = run.measurement.figures, request.validation.gates
    past = [
        n for n, value in figures.items() if judge(n, value, tolerance, limits).verdict != "pass"
    ]
    said = "; ".join(GATES[name].wording.format(value) for name, value in figures.items())
    message = f"On GPUs where the runtime rounds the inputs too, {said}."
    severity: Severity = "info"
    if past:
        severity = "fail" if any(getattr(limits, name) is not None for name in past) else "warn"
        message += f" That is past {' and '.join(past)}; `runtimes` says how to avoid it."
    note = finding(severity, FindingCode.RUNTIME_ROUNDS_INPUTS, message)
    return run.measurement.generation, [note]


def with_rounded_inputs(candidate: Checkpoint, weights: Collection[str]) -> Checkpoint:
    rounded = {
        name: _rounding_inputs(candidate.tensors[name])
        for name in weights
        if candidate.tensors[name].encoding.name in UNASKED_INPUTS
    }
    return replace(candidate, tensors={**candidate.tensors, **rounded})


def _rounding_inputs(weight: Tensor) -> Tensor:
    view = RowRange(weight.name, weight.shape, weight, row_block=weight.row_block)
    view.encoding = replace(weight.encoding, inputs=UNASKED_INPUTS[weight.encoding.name])
    return view
