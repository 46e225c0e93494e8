"""Reads a job's output back once, and stores each `check` unit's share of the tensors."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.job import StageName
from weighbridge.quality.shares import equal_shares, shares_by_file
from weighbridge.stages import workspace
from weighbridge.stages.inputs import pinned_files
from weighbridge.stages.parts import StoredParts, save_parts
from weighbridge.stages.protocol import Results, UnitResult
from weighbridge.stages.state import JobState
from weighbridge.storage.files import File

Shares = Mapping[str, Iterable[Any]]
"""Holds batches of pairs under each unit's number, and the findings of pairing under `findings`."""

_BATCH_PAIRS = 4096
"""A unit holds only so many pairs at once, as one file may have all of a model's tensors."""


def save_shares(state: JobState, results: Results) -> UnitResult:
    """Returns what to add to the result of the last unit that runs before the check."""
    if state.summary.level == "none":
        return {}
    weight_files = state.weight_files()
    try:
        shares = _deal(state, results, weight_files)
    except CheckpointError:  # The check meets the same error, and reports it.
        return {}
    table = save_parts(state.job, shares, pinned_files(state.inputs) | weight_files)
    return {"shares": workspace.save(state.job, {_versions(weight_files): table})}


def load_shares(state: JobState, results: Results, weight_files: dict[str, File]) -> Shares:
    """Deals again unless this code has stored shares of these very files."""
    saved = results[StageName.STORE if state.summary.files else StageName.PLAN][0].get("shares")
    table = workspace.load(state.job, saved).get(_versions(weight_files)) if saved else None
    stored = StoredParts.open(state.job, table, pinned_files(state.inputs) | weight_files)
    return stored or _deal(state, results, weight_files)


def _deal(state: JobState, results: Results, weight_files: dict[str, File]) -> Shares:
    # The tables of names, which the pairs do not need, take a tenth of this unit's memory.
    stored = state.candidate(results, weight_files)
    if state.request.target:
        stored = replace(stored, undecoded=None)
    output, count = state.paired(stored), state.summary.check_units
    pairs, findings = output.pairs, output.findings
    del output, stored
    if state.summary.files:
        shares = shares_by_file(pairs, state.file_maps(), count)
    else:
        shares = equal_shares(pairs, count)
    batches = {
        str(index): [share[at : at + _BATCH_PAIRS] for at in range(0, len(share), _BATCH_PAIRS)]
        for index, share in enumerate(shares)
    }
    return {"findings": [findings], **batches}


def _versions(weight_files: dict[str, File]) -> str:
    entries = [file.entry for file in weight_files.values()]
    return hashlib.sha256(repr(entries).encode()).hexdigest()
