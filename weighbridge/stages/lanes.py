"""Carries a model's hidden states from unit to unit of a lane, through the job's workspace."""

import hashlib
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from weighbridge.contract.document import Document
from weighbridge.contract.errors import StorageError, TransientError
from weighbridge.contract.job import StageName
from weighbridge.runner.parts import Part, Side
from weighbridge.stages import rounded
from weighbridge.stages.protocol import JobContext, OnProgress, Results, Schedule, UnitResult
from weighbridge.stages.reference_cache import (
    ReferenceCache,
    cache_in,
    with_checksum,
    without_checksum,
)
from weighbridge.stages.reference_identity import identity_of
from weighbridge.stages.sections import CODE_HASH
from weighbridge.stages.state import JobState
from weighbridge.storage.locations import is_local, join, open_folder

_ORIGINS = ("source", "adapter", "config_from")
_FOLDER = "states"


class Handover(Document):
    """A handover is the result of a unit in a lane."""

    code_hash: str = CODE_HASH
    side: Side
    files: dict[str, str] = {}  # noqa: RUF012 - pydantic copies defaults
    """The workspace has each batch's states in one of these files."""

    spent_files: list[str] = []  # noqa: RUF012
    """The unit before left these. They can go once this result has been committed."""

    is_last: bool = True
    """No later unit of the lane has anything to do."""

    identity: str | None = None
    """This is the reference's, so that only the lane's first unit reads all of it."""


@dataclass
class WorkspaceShelf:
    job: JobContext
    files: dict[str, str] = field(default_factory=dict)

    def get(self, key: str) -> bytes | None:
        file = open_folder(self.job.workspace).file(self.files[key]) if key in self.files else None
        return without_checksum(key, file.read_all()) if file else None

    def put(self, key: str, content: Callable[[], bytes]) -> None:
        # The name is this attempt's own, so that no other attempt can replace a committed result.
        self.files[key] = f"{_FOLDER}/{secrets.token_hex(12)}"
        open_folder(self.job.workspace).put(self.files[key], with_checksum(key, content()))


class EarlierWork:
    """This shelf has what earlier units made of one pass, and for a reference also earlier jobs."""

    def __init__(
        self, state: JobState, side: Side, handovers: Sequence[Handover], on_progress: OnProgress
    ) -> None:
        own = [each for each in handovers if each.side == side]
        self._state, self._on_progress = state, on_progress
        self._handed = WorkspaceShelf(
            state.job, {k: n for each in own for k, n in each.files.items()}
        )
        self.identity = next((each.identity for each in own if each.identity), None)
        location = state.job.reference_cache
        # Weights that are merged from a local and a remote file are known by neither kind's test.
        merged = {is_local(state.inputs[n].folder) for n in _ORIGINS if n in state.inputs}
        if state.request.adapter and len(merged) > 1:
            location = None
        if location is None and (state.rounded_inputs() or state.request.adapter):
            # This job alone needs it twice.
            location = cache_in(join(state.job.workspace, _FOLDER))
        cache = ReferenceCache(location) if location and side == "reference" else None
        self._cache = cache if cache and cache.is_on else None

    def get(self, key: str) -> bytes | None:
        if (handed := self._handed.get(key)) or not self._cache:
            return handed
        return self._cache.get(self._cache_key(key))

    def put(self, key: str, content: Callable[[], bytes]) -> None:
        if self._cache:
            self._cache.put(self._cache_key(key), content())

    def _cache_key(self, key: str) -> str:
        state = self._state
        if self.identity is None:
            assert state.reference
            fields = ("reference",) if state.request.reference else _ORIGINS
            origins = (state.inputs[name] for name in fields if name in state.inputs)
            self.identity = identity_of(state.reference, origins, lambda: self._on_progress(0))
        return hashlib.sha256(f"{self.identity}/{key}".encode()).hexdigest()


def handovers_to(stage: str, index: int, results: Results) -> list[Handover]:
    """Returns what the unit takes up. Another release's worker may have left nothing of use."""
    stages = Schedule.model_validate(results[StageName.PLAN][0]).stages
    needs = next(each for each in stages if each.name == stage).needs(index)
    made = (result for number, result in enumerate(results.get(stage, ())) if number in needs)
    usable = (result["handover"] for result in made if "handover" in result)
    return [Handover.model_validate(each) for each in usable if each["code_hash"] == CODE_HASH]


def run_lane_unit(
    state: JobState,
    stage: str,
    index: int,
    results: Results,
    on_progress: OnProgress,
    run_part: Callable[[Part, EarlierWork, WorkspaceShelf], bool],
) -> UnitResult:
    """`run_part` fills the shelf that it is given, and returns whether the pass is over."""
    division = state.summary.divisions.get(stage)
    parts = division.parts() if division else []
    if index > len(parts):  # Another release has planned the job.
        return {}
    part, earlier = parts[index - 1], handovers_to(stage, index, results)
    before = next((each for each in earlier if each.side == part.side), Handover(side=part.side))
    for name in before.spent_files:
        open_folder(state.job.workspace).purge(name)
    if part.run and before.is_last:
        handover = before.model_copy(update={"spent_files": []})
    else:
        work, made = EarlierWork(state, part.side, [before], on_progress), WorkspaceShelf(state.job)
        is_last = run_part(part, work, made)
        handover = Handover(
            side=part.side,
            files=made.files or before.files,
            spent_files=list(before.files.values()) if made.files else [],
            is_last=is_last,
            identity=work.identity,
        )
    return {"handover": handover.model_dump(mode="json")}


def clear_states(job: JobContext, results: Results) -> None:
    """Deletes the hidden states of a job that has ended. What stays expires with the job."""
    stages = (
        stage for planned in results.get(StageName.PLAN, ()) for stage in planned.get("stages", ())
    )
    if job.request.runtime or any(stage.get("lanes") for stage in stages):
        with suppress(StorageError, TransientError):
            open_folder(job.workspace).remove_all(_FOLDER)
            if job.request.needs_rounding:
                open_folder(job.workspace).remove_all(rounded.FOLDER)
