"""Reads a job's output back once, and stores each `check` unit's share of the tensors."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.job import StageName
from weighbridge.quality.pairing import Pair, with_yardsticks
from weighbridge.stages import workspace
from weighbridge.stages.conversion import pinned_files
from weighbridge.stages.protocol import Results, UnitResult
from weighbridge.stages.rounded import load_rounded
from weighbridge.stages.sections import StoredSections, save_sections
from weighbridge.stages.state import JobState
from weighbridge.storage.files import File
from weighbridge.writing.engine import FileMap

Shares = Mapping[str, Iterable[Any]]
"""Shares map each unit's number to batches of pairs, and `findings` to those of pairing."""

BATCH_PAIRS = 4096
"""A unit holds only so many pairs at once, as one file may have all of a model's tensors."""
_Holding = tuple[int, tuple[int, ...]]


def save_shares(state: JobState, results: Results) -> UnitResult:
    """Returns what to add to the result of the last unit that runs before the check."""
    if state.summary.level == "none":
        return {}
    weight_files = state.weight_files()
    try:
        shares = _divide(state, results, weight_files)
    except CheckpointError:  # The check meets the same error, and reports it.
        return {}
    table = save_sections(state.job, shares, pinned_files(state.inputs) | weight_files)
    return {"shares": workspace.save(state.job, {_versions(weight_files): table})}


def load_shares(state: JobState, results: Results, weight_files: dict[str, File]) -> Shares:
    """Divides the tensors again, unless this code has stored shares of these very files."""
    saved = results[StageName.STORE if state.summary.files else StageName.PLAN][0].get("shares")
    table = workspace.load(state.job, saved).get(_versions(weight_files)) if saved else None
    stored = StoredSections.open(state.job, table, pinned_files(state.inputs) | weight_files)
    return stored or _divide(state, results, weight_files)


def _divide(state: JobState, results: Results, weight_files: dict[str, File]) -> Shares:
    # The tables of names, which the pairs do not need, take a tenth of this unit's memory.
    stored = state.candidate(results, weight_files)
    if state.request.target:
        stored = replace(stored, undecoded=None)
    pairs, findings = state.pair_with_reference(stored)
    if rounded := load_rounded(state.job, results):
        pairs = with_yardsticks(pairs, {weight.name: weight.yardstick for weight in rounded})
    count = state.summary.check_units
    del stored
    if state.summary.files:
        shares = shares_by_file(pairs, state.file_maps(), count)
    else:
        shares = _equal_shares(pairs, count)
    batches = {
        str(index): [share[at : at + BATCH_PAIRS] for at in range(0, len(share), BATCH_PAIRS)]
        for index, share in enumerate(shares)
    }
    return {"findings": [findings], **batches}


def _versions(weight_files: dict[str, File]) -> str:
    entries = [file.entry for file in weight_files.values()]
    return hashlib.sha256(repr(entries).encode()).hexdigest()


def _equal_shares(pairs: Sequence[Pair], count: int) -> list[list[Pair]]:
    shares: list[list[Pair]] = [[] for _ in range(count)]
    total, before = sum(pair.reference.stored_bytes for pair in pairs) + 1, 0
    for pair in pairs:
        shares[before * count // total].append(pair)
        before += pair.reference.stored_bytes
    return shares


def shares_by_file(pairs: Sequence[Pair], files: Iterable[FileMap], count: int) -> list[list[Pair]]:
    """Gives each pair to the file that holds most of it, by their names. A miss costs only time.

    Workers of several releases may check one job, so all releases must divide alike.
    """
    if count == 1:
        return [list(pairs)]
    holders = _holders((name for pair in pairs for name in _enclosing(pair.candidate.name)), files)
    shares: list[list[Pair]] = [[] for _ in range(count)]
    loads = [0] * count
    for pair in pairs:
        known = filter(None, (holders[name][1] for name in _enclosing(pair.candidate.name)))
        index = min(next(known, range(count)), key=loads.__getitem__)
        shares[index].append(pair)
        loads[index] += pair.reference.stored_bytes
    return shares


def _holders(modules: Iterable[str], files: Iterable[FileMap]) -> dict[str, _Holding]:
    """Returns for each module the most bytes that a file holds of it, and all such files."""
    holders: dict[str, _Holding] = dict.fromkeys(modules, (0, ()))
    shared: dict[_Holding, _Holding] = {}  # Few of them differ.
    for index, file in enumerate(files):
        held: Counter[str] = Counter()
        for tensor, size in zip(file.tensors, file.sizes, strict=True):
            for module in filter(holders.__contains__, _enclosing(tensor or "")):
                held[module] += size
        for module, size in held.items():
            most, indexes = holders[module]
            if size >= most:
                holding = size, (*indexes, index) if size == most else (index,)
                holders[module] = shared.setdefault(holding, holding)
    return holders


def _enclosing(name: str) -> Iterator[str]:
    """Yields the name, then the modules around it, as a stored tensor may be renamed or fused."""
    while name:
        yield name
        name = name.rpartition(".")[0]
