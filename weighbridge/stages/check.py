"""Reads the output back. Each unit verifies one file's bytes and weighs a share of the tensors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.contract.document import Document
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.contract.job import StageName
from weighbridge.contract.report import GateResult, TensorQuality
from weighbridge.quality.checks import Examination
from weighbridge.quality.gates import TENSOR_GATES, worst_gates
from weighbridge.quality.integrity import FileVerifier, verify_manifest
from weighbridge.quality.moved_weights import Drift, excuse, find_drift
from weighbridge.quality.pairing import Pair
from weighbridge.quality.weights import Weighed, weigh_tensors
from weighbridge.quality.whole_checkpoint import WholeCheckpoint
from weighbridge.stages import workspace
from weighbridge.stages.dealing import load_shares
from weighbridge.stages.protocol import OnProgress, Results, UnitResult
from weighbridge.stages.state import JobState
from weighbridge.storage.files import File


class Checked(Document):
    versions: list[str | None]
    """Of the weight files that were verified. Only these versions may be published."""

    findings: list[Finding]
    """All of them, those of the examinations too."""

    gates: list[GateResult]
    tensors: list[TensorQuality]
    examinations: list[Examination] = []  # noqa: RUF012 - pydantic copies defaults
    """The checks of the whole checkpoint, which the first unit makes."""


@dataclass
class _Tally:
    """Gathers a unit's results. It keeps few objects for each tensor, as there may be many."""

    examinations: list[Examination] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    gates: list[GateResult] = field(default_factory=list)
    tensors: list[dict[str, Any]] = field(default_factory=list)

    def add(self, weighed: Sequence[Weighed]) -> None:
        self.findings += [tensor.finding for tensor in weighed if tensor.finding]
        self.gates = worst_gates([*self.gates, *(gate for each in weighed for gate in each.gates)])
        self.tensors += [each.quality.model_dump(mode="json") for each in weighed if each.quality]


def check(state: JobState, index: int, results: Results, on_progress: OnProgress) -> UnitResult:
    weight_files, tally, versions = state.weight_files(), _Tally(), []
    batches: Iterable[list[Pair]] = ()
    with _noting_unreadable(tally):
        shares = load_shares(state, results, weight_files)
        if index == 0:
            [of_pairing] = shares["findings"]
            tally.examinations = _check_whole(
                state, state.candidate(results, weight_files), of_pairing
            )
        batches = shares[str(index)]
    weigh = partial(_weigh, state, batches, tally, on_progress)
    if state.request.target:
        stored = weight_files.get(state.summary.files[index].name)
        digests = workspace.load(state.job, results[StageName.CONVERT][index])["digests"]
        damage = _verify(FileVerifier(state.file_map(index), stored, digests), stored, weigh)
        versions.append(stored.version if stored else None)
    else:
        damage = verify_manifest(state.inputs["source"], index, state.summary.check_units)
        weigh()
    of_whole = [each for examination in tally.examinations for each in examination.findings]
    checked = Checked(
        versions=versions,
        examinations=tally.examinations,
        findings=damage + of_whole + tally.findings,
        gates=tally.gates,
        tensors=[],
    )
    return workspace.save(state.job, checked.model_dump(mode="json") | {"tensors": tally.tensors})


@contextmanager
def _noting_unreadable(tally: _Tally) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:  # from its headers, or from rows that contradict each other
        unreadable = finding("fail", FindingCode.UNREADABLE_OUTPUT, error.message)
        tally.findings, tally.gates, tally.tensors = [unreadable], [], []


def _verify(
    verifier: FileVerifier, stored: File | None, weigh: Callable[[], None]
) -> list[Finding]:
    """Hashes the file from the reads that `weigh` makes, and returns the damage."""
    if stored:
        stored.watcher = verifier.see
    weigh()
    damage = verifier.finish()
    if stored:
        stored.watcher = None
        stored.flush()  # A power cut must not undo what the ledger is told has been checked.
    return damage


def _weigh(
    state: JobState, batches: Iterable[list[Pair]], tally: _Tally, on_progress: OnProgress
) -> None:
    def references() -> Iterable[Tensor]:
        return state.reference.tensors.values() if state.reference else ()

    with _noting_unreadable(tally):
        for pairs in batches:
            tally.add(
                [*weigh_tensors(pairs, references, state.request.validation.gates, on_progress)]
            )


def _check_whole(
    state: JobState, candidate: Checkpoint, of_pairing: list[Finding]
) -> list[Examination]:
    if not candidate.tensors:  # The plan has found that it cannot be read.
        return []
    other = state.reference if state.request.reference else None
    is_ours = state.request.target is not None
    whole = WholeCheckpoint(candidate, other, is_ours, state.summary.source_format)
    return whole.examine(of_pairing)


def gather_checks(state: JobState, results: Results) -> tuple[Checked, Drift | None]:
    """All units' results as one. Findings on tensors that only drifted are taken out."""
    stored = workspace.load_all(state.job, results.get(StageName.CHECK, ()))
    checks = [Checked.model_validate(checked) for checked in stored]
    tensors = [tensor for checked in checks for tensor in checked.tensors]
    findings = [finding for checked in checks for finding in checked.findings]
    gates = worst_gates(gate for checked in checks for gate in checked.gates)
    request = state.request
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
