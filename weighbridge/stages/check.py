"""Reads the output back. Each unit verifies one file's bytes and weighs a share of the tensors."""

from weighbridge.errors import CheckpointError
from weighbridge.planning import Conversion
from weighbridge.quality.gates import worst_gates
from weighbridge.quality.integrity import verify_file
from weighbridge.quality.weights import weigh_tensors
from weighbridge.report import Document, Finding, GateResult, TensorQuality
from weighbridge.stages import workspace
from weighbridge.stages.protocol import OnProgress, Results, UnitResult
from weighbridge.stages.state import CHECK, CONVERT, JobState
from weighbridge.tensor import Tensor


class Checked(Document):
    version: str | None
    """Of the file that was verified. Only that version may be published."""

    findings: list[Finding]
    gates: list[GateResult]
    tensors: list[TensorQuality]


def shares(conversion: Conversion) -> list[list[Tensor]]:
    """The reference's tensors in equal parts. Not by file: a tensor may be split over several."""
    parts: list[list[Tensor]] = [[] for _ in conversion.blueprint.files]
    total, before = conversion.reference.stored_bytes + 1, 0
    for tensor in conversion.reference.tensors.values():
        parts[before * len(parts) // total].append(tensor)
        before += tensor.stored_bytes
    return parts


def check(state: JobState, index: int, results: Results, on_progress: OnProgress) -> UnitResult:
    conversion = state.conversion
    planned = conversion.blueprint.files[index]
    weight_files = state.weight_files()
    stored = weight_files.get(planned.name)
    digests = workspace.load(state.job, results[CONVERT][index])["digests"]
    findings = verify_file(planned, digests, stored)
    weighed = []
    try:
        output = state.read_back(results, weight_files)
        if index == 0:
            findings += output.findings
        pairs = [output.pairs[t.name] for t in shares(conversion)[index] if t.name in output.pairs]
        weighed = list(weigh_tensors(pairs, conversion.request.validation.gates, on_progress))
    except CheckpointError as error:  # from its headers, or from rows that contradict each other
        findings.append(Finding(severity="fail", code="unreadable_output", message=error.message))
    checked = Checked(
        version=stored.version if stored else None,
        findings=findings + [finding for tensor in weighed for finding in tensor.findings],
        gates=worst_gates(gate for tensor in weighed for gate in tensor.gates),
        tensors=[tensor.quality for tensor in weighed],
    )
    return workspace.save(state.job, checked.model_dump(mode="json"))


def load_checks(state: JobState, results: Results) -> list[Checked]:
    stored = workspace.load_all(state.job, results.get(CHECK, ()))
    return [Checked.model_validate(checked) for checked in stored]
