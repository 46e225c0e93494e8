"""Reads the output back. Each unit verifies one file's bytes and compares some tensors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.contract.document import Document
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.file_names import REPORT_NAME
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.contract.gates import TENSOR_GATES
from weighbridge.contract.job import StageName
from weighbridge.contract.report import GateResult, TensorQuality
from weighbridge.quality.checks import Examination
from weighbridge.quality.gates import worst_gates
from weighbridge.quality.integrity import FileVerifier, WatchedFile, verify_manifest
from weighbridge.quality.moved_weights import MovedWeights, as_rounded, find_moved, without_moved
from weighbridge.quality.rescaling import Factors, balance
from weighbridge.quality.weights import Comparison, compare_tensors
from weighbridge.quality.whole_checkpoint import WholeCheckpoint
from weighbridge.stages import workspace
from weighbridge.stages.protocol import OnProgress, Results, UnitResult
from weighbridge.stages.shares import load_shares
from weighbridge.stages.state import JobState
from weighbridge.storage.files import File


class Checked(Document):
    versions: list[str | None]
    """Only these versions of the weight files were verified, and may be published."""

    findings: list[Finding]
    """These include the examinations' findings."""

    gates: list[GateResult]
    tensors: list[TensorQuality]
    examinations: list[Examination] = []  # noqa: RUF012 - pydantic copies defaults
    """The first unit makes these checks of the whole checkpoint."""

    factors: list[Factors] = []  # noqa: RUF012 - pydantic copies defaults


@dataclass
class _Tally:
    """A tally gathers a unit's results. It keeps few objects for each of many tensors."""

    examinations: list[Examination] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    gates: list[GateResult] = field(default_factory=list)
    tensors: list[dict[str, Any]] = field(default_factory=list)
    factors: list[Factors] = field(default_factory=list)

    def add(self, compared: Sequence[Comparison]) -> None:
        self.findings += [tensor.finding for tensor in compared if tensor.finding]
        self.gates = worst_gates([*self.gates, *(gate for each in compared for gate in each.gates)])
        self.tensors += [each.quality.model_dump(mode="json") for each in compared if each.quality]
        self.factors += [factors for each in compared for factors in each.factors]


def check(state: JobState, index: int, results: Results, on_progress: OnProgress) -> UnitResult:
    weight_files, tally = state.weight_files(), _Tally()
    compare = partial(_compare, state, index, results, tally, on_progress)
    if state.request.target:
        name = state.summary.files[index].name
        stored = weight_files.get(name)
        digests = workspace.load(state.job, results[StageName.CONVERT][index])["digests"]
        verifier = FileVerifier(state.file_map(index), stored, digests)
        compare(weight_files | ({name: WatchedFile(stored, verifier)} if stored else {}))
        damage, versions = verifier.finish(), [stored.version if stored else None]
        if stored:
            stored.flush()  # A power cut must not undo what the ledger is told has been checked.
    else:
        damage = verify_manifest(state.inputs["source"], index, state.summary.check_units)
        compare(weight_files)
        versions = []
    of_whole = [each for examination in tally.examinations for each in examination.findings]
    checked = Checked(
        versions=versions,
        examinations=tally.examinations,
        findings=damage + of_whole + tally.findings,
        gates=tally.gates,
        tensors=[],
        factors=tally.factors,
    )
    return workspace.save(state.job, checked.model_dump(mode="json") | {"tensors": tally.tensors})


def _compare(
    state: JobState,
    index: int,
    results: Results,
    tally: _Tally,
    on_progress: OnProgress,
    weight_files: dict[str, File],
) -> None:
    def references() -> Iterable[Tensor]:
        return state.reference.tensors.values() if state.reference else ()

    try:
        shares = load_shares(state, results, weight_files)
        if index == 0:
            [of_pairing] = shares["findings"]
            tally.examinations = _check_whole(
                state, state.candidate(results, weight_files), of_pairing
            )
        for pairs in shares[str(index)]:
            gates, is_foreign = state.request.validation.gates, bool(state.request.reference)
            tally.add([*compare_tensors(pairs, references, gates, on_progress, is_foreign)])
    except CheckpointError as error:  # from its headers, or from rows that contradict each other
        unreadable = finding("fail", FindingCode.UNREADABLE_OUTPUT, error.message)
        tally.findings, tally.gates, tally.tensors = [unreadable], [], []


def _check_whole(
    state: JobState, candidate: Checkpoint, of_pairing: list[Finding]
) -> list[Examination]:
    if not candidate.tensors:  # The plan has found that it cannot be read.
        return []
    other = state.reference if state.request.reference else None
    is_ours = state.request.target is not None
    whole = WholeCheckpoint(candidate, other, is_ours, state.summary.is_source_whole)
    return whole.examine(of_pairing)


def gather_checks(state: JobState, results: Results) -> tuple[Checked, MovedWeights | None]:
    """Returns all units' results as one, less the findings on weights that moved on purpose."""
    stored = workspace.load_all(state.job, results.get(StageName.CHECK, ()))
    checks = [Checked.model_validate(checked) for checked in stored]
    tensors = [tensor for checked in checks for tensor in checked.tensors]
    findings = [finding for checked in checks for finding in checked.findings]
    gates = worst_gates(gate for checked in checks for gate in checked.gates)
    request = state.request
    limits = request.validation.gates
    # This job's own rounding has yardsticks, and a limit that the request sets is meant as it is.
    is_strict = any(getattr(limits, gate) is not None for gate in TENSOR_GATES)
    cancelled, unbalanced = balance([each for checked in checks for each in checked.factors])
    moved = None
    if request.reference and not is_strict and findings:
        published = None if request.target else state.inputs["source"].files.get(REPORT_NAME)
        moved = find_moved(tensors, findings, cancelled, as_rounded(tensors, published))
    if moved:
        findings += unbalanced
        findings, gates = without_moved(moved, findings, gates)
    versions = [version for checked in checks for version in checked.versions]
    examinations = [each for checked in checks for each in checked.examinations]
    return Checked(
        versions=versions,
        findings=findings,
        gates=gates,
        tensors=tensors,
        examinations=examinations,
    ), moved
