"""Reads the output back. Each unit verifies one file's bytes and weighs a share of the tensors."""

from weighbridge.errors import CheckpointError
from weighbridge.quality.configs import check_layer_count, compare_configs
from weighbridge.quality.gates import worst_gates
from weighbridge.quality.integrity import verify_file, verify_manifest
from weighbridge.quality.moved_weights import Drift, excuse, find_drift
from weighbridge.quality.pairing import share_of
from weighbridge.quality.structure import check_structure
from weighbridge.quality.tokenizers import compare_tokenizers
from weighbridge.quality.weights import weigh_tensors
from weighbridge.report import Document, Finding, GateResult, TensorQuality
from weighbridge.stages import workspace
from weighbridge.stages.protocol import OnProgress, Results, UnitResult
from weighbridge.stages.state import CHECK, CONVERT, JobState, StoredOutput


class Checked(Document):
    versions: list[str | None]
    """Of the weight files that were verified. Only these versions may be published."""

    findings: list[Finding]
    gates: list[GateResult]
    tensors: list[TensorQuality]


def check(state: JobState, index: int, results: Results, on_progress: OnProgress) -> UnitResult:
    conversion, units = state.conversion, state.conversion.check_units
    weight_files, versions, weighed = state.weight_files(), [], []
    if conversion.request.target:
        planned = conversion.blueprint.files[index]
        stored = weight_files.get(planned.name)
        digests = workspace.load(state.job, results[CONVERT][index])["digests"]
        findings = verify_file(planned, digests, stored)
        versions.append(stored.version if stored else None)
    else:
        findings = verify_manifest(conversion.inputs["source"], index, units)
    try:
        output = state.read_back(results, weight_files)
        if index == 0:
            findings += _check_whole(state, output)
        references = conversion.reference.tensors.values() if conversion.reference else ()
        pairs, gates = share_of(output.pairs, index, units), conversion.request.validation.gates
        weighed = list(weigh_tensors(pairs, references, gates, on_progress))
    except CheckpointError as error:  # from its headers, or from rows that contradict each other
        findings.append(Finding(severity="fail", code="unreadable_output", message=error.message))
    checked = Checked(
        versions=versions,
        findings=findings + [tensor.finding for tensor in weighed if tensor.finding],
        gates=worst_gates(gate for tensor in weighed for gate in tensor.gates),
        tensors=[tensor.quality for tensor in weighed if tensor.quality],
    )
    return workspace.save(state.job, checked.model_dump(mode="json"))


def _check_whole(state: JobState, output: StoredOutput) -> list[Finding]:
    conversion = state.conversion
    is_ours = conversion.request.target is not None
    findings = [*output.findings, *check_structure(output.checkpoint, is_ours)]
    if not is_ours:
        findings += check_layer_count(output.checkpoint)
    if conversion.reference and conversion.reference is not conversion.source:
        findings += compare_configs(conversion.reference, output.checkpoint)
        findings += compare_tokenizers(conversion.reference, output.checkpoint)
    return findings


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
    is_strict = {limits.min_sqnr_db, limits.min_row_sqnr_db, limits.max_gain_error} != {None}
    drift = find_drift(tensors, findings) if request.reference and not is_strict else None
    if drift:
        findings, gates = excuse(drift, findings, gates)
    versions = [version for checked in checks for version in checked.versions]
    return Checked(versions=versions, findings=findings, gates=gates, tensors=tensors), drift
