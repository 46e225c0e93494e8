"""Reads the output back. Each unit verifies one file's bytes and weighs a share of the tensors."""

from collections.abc import Mapping
from functools import partial

from weighbridge.errors import CheckpointError
from weighbridge.quality.checks import Examination
from weighbridge.quality.gates import TENSOR_GATES, worst_gates
from weighbridge.quality.integrity import FileVerifier, verify_manifest
from weighbridge.quality.moved_weights import Drift, excuse, find_drift
from weighbridge.quality.weights import Weighed, weigh_tensors
from weighbridge.quality.whole_checkpoint import WholeCheckpoint
from weighbridge.report import Document, Finding, GateResult, TensorQuality
from weighbridge.stages import workspace
from weighbridge.stages.protocol import OnProgress, Results, UnitResult
from weighbridge.stages.state import CHECK, CONVERT, JobState, StoredOutput
from weighbridge.storage.files import File, Watcher


class Checked(Document):
    versions: list[str | None]
    """Of the weight files that were verified. Only these versions may be published."""

    findings: list[Finding]
    """All of them, those of the examinations too."""

    gates: list[GateResult]
    tensors: list[TensorQuality]
    examinations: list[Examination] = []  # noqa: RUF012 - pydantic copies defaults
    """The checks of the whole checkpoint, which the first unit makes."""


def check(state: JobState, index: int, results: Results, on_progress: OnProgress) -> UnitResult:
    conversion, weight_files = state.conversion, state.weight_files()
    weigh = partial(_weigh, state, index, results, weight_files, on_progress)
    versions = []
    if conversion.request.target:
        planned = conversion.blueprint.files[index]
        stored = weight_files.get(planned.name)
        verifier = FileVerifier(planned, stored)
        examinations, findings, weighed = weigh({planned.name: verifier.see})
        damage = verifier.finish(workspace.load(state.job, results[CONVERT][index])["digests"])
        versions.append(stored.version if stored else None)
        if stored:
            stored.flush()  # A power cut must not undo what the ledger is told has been checked.
    else:
        damage = verify_manifest(conversion.inputs["source"], index, conversion.check_units)
        examinations, findings, weighed = weigh({})
    findings += [each for examination in examinations for each in examination.findings]
    checked = Checked(
        versions=versions,
        examinations=examinations,
        findings=damage + findings + [tensor.finding for tensor in weighed if tensor.finding],
        gates=worst_gates(gate for tensor in weighed for gate in tensor.gates),
        tensors=[tensor.quality for tensor in weighed if tensor.quality],
    )
    return workspace.save(state.job, checked.model_dump(mode="json"))


def _weigh(
    state: JobState,
    index: int,
    results: Results,
    weight_files: dict[str, File],
    on_progress: OnProgress,
    watchers: Mapping[str, Watcher],
) -> tuple[list[Examination], list[Finding], list[Weighed]]:
    conversion, examinations = state.conversion, []
    references = conversion.reference.tensors.values() if conversion.reference else ()
    gates = conversion.request.validation.gates
    watched: Mapping[str, File] = {}
    try:
        output = state.read_back(results, weight_files)
        watched = output.weight_files
        for name, file in watched.items():
            file.watcher = watchers.get(name)
        if index == 0:
            examinations = _check_whole(state, output)
        weighed = weigh_tensors(output.shares[index], references, gates, on_progress)
        return examinations, [], list(weighed)
    except CheckpointError as error:  # from its headers, or from rows that contradict each other
        unreadable = Finding(severity="fail", code="unreadable_output", message=error.message)
        return examinations, [unreadable], []
    finally:
        for file in watched.values():  # Generation reads the same files.
            file.watcher = None


def _check_whole(state: JobState, output: StoredOutput) -> list[Examination]:
    conversion = state.conversion
    if not output.checkpoint.tensors:  # The plan has found that it cannot be read.
        return []
    other = conversion.reference if conversion.request.reference else None
    is_ours = conversion.request.target is not None
    return WholeCheckpoint(output.checkpoint, other, is_ours).examine(output.findings)


def gather_checks(state: JobState, results: Results) -> tuple[Checked, Drift | None]:
    """All units' results as one. Findings on tensors that only drifted are taken out."""
    stored = workspace.load_all(state.job, results.get(CHECK, ()))
    checks = [Checked.model_validate(checked) for checked in stored]
    tensors = [tensor for checked in checks for tensor in checked.tensors]
    findings = [finding for checked in checks for finding in checked.findings]
    gates = worst_gates(gate for checked in checks for gate in checked.gates)
    request = state.conversion.request
    limits = request.validation.gates
    # Our own rounding never moves weights, and a limit that the request sets is meant as it is.
    is_strict = any(getattr(limits, gate) is not None for gate in TENSOR_GATES)
    drift = find_drift(tensors, findings) if request.reference and not is_strict else None
    if drift:
        findings, gates = excuse(drift, findings, gates)
    versions = [version for checked in checks for version in checked.versions]
    examinations = [each for checked in checks for each in checked.examinations]
    return Checked(
        versions=versions,
        findings=findings,
        gates=gates,
        tensors=tensors,
        examinations=examinations,
    ), drift
