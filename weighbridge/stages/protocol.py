"""Tells a scheduler how to run a job's units. Importing this loads no format or kernel.

A job starts with the unit `plan`, whose result names the stages that follow. Stages run one after
another, and the units of one stage at once, on any machine, but for what `Stage.needs` says. A unit
may be killed and run again. The last stage is `publish`: a job that has reached it can no longer be
cancelled. A job that fails or is cancelled runs the unit `abandon`, which clears its destination.
If it finds the job published after all, its result is the `Outcome`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from pydantic import ConfigDict, Field

from weighbridge.contract.document import Document
from weighbridge.contract.job import Failure, Output, StageName
from weighbridge.contract.report import Verdict
from weighbridge.contract.versions import SparseRequest

EXCLUSIVE_STAGES = (StageName.PLAN, StageName.STORE, StageName.PUBLISH, StageName.ABANDON)
"""These change what the destination shows, so a scheduler must never let two attempts overlap."""

MODEL_STAGES = (StageName.CALIBRATE, StageName.ROUND, StageName.GENERATE)
"""These run a model, with torch and on all of their threads."""

ENDED_NAME = "ended.json"
"""A service keeps an ended job's record under this name in the job's workspace."""


UnitResult = dict[str, Any]
"""A unit's result is a small JSON object. Anything large is put in the job's workspace."""

Results = Mapping[str, Sequence[UnitResult]]
"""Results map each stage to its units' results, in order. Those of a stage that has not finished
are empty, but for the ones that the unit at hand needs."""

OnProgress = Callable[[int], None]
"""A unit calls this with each further number of bytes that it has done."""


class LedgerDocument(Document):
    """This is a part of a job's record. A later release's fields survive when it is rewritten."""

    model_config = ConfigDict(extra="allow")


class JobContext(LedgerDocument):
    id: str
    request: SparseRequest
    """The request's paths are absolute."""

    destination: str
    workspace: str
    """Every worker reaches this folder or prefix, which is the job's own and keeps the report."""

    allow: tuple[str, ...] | None = None
    """The job may reach these folders and URI prefixes, or all if this is None."""

    owner: str | None = None
    """A job that dies with one process has `claims.this_process()` here, so its claim dies too."""

    retry_of: str | None = None
    receipts: str | None = None
    """A job that can be retried notes its finished shards in this folder. Retries share it."""

    keeps_shards: bool = False
    """This is set once the job has failed, for `abandon` to leave those shards to a retry."""

    reference_cache: str | None = None
    """Jobs share what their references have computed through this folder."""


class Stage(LedgerDocument):
    name: str
    unit_bytes: list[int]
    """Each unit has this share of the job's progress."""

    needs_gpu: bool = False
    prefers_gpu: bool = False
    """The stage goes to a GPU worker if one is alive."""

    lanes: int = 0
    """If there are lanes, units 1 and up are dealt to them in turn, and unit 0 ends the stage.

    A release that knows no lanes takes the result of unit 0, which needs the others only for speed.
    """

    early_lanes: list[int] = Field(default_factory=list)
    """These lanes may start while earlier stages still run."""

    def order(self) -> list[int]:
        numbers = list(range(len(self.unit_bytes)))
        return [*numbers[1:], 0] if self.lanes else numbers

    def needs(self, number: int) -> list[int]:
        """Returns the units of this stage whose results the unit takes up."""
        if self.lanes and number == 0:
            return list(range(len(self.unit_bytes)))[-self.lanes :]
        return [number - self.lanes] if 0 < self.lanes < number else []

    def is_early(self, number: int) -> bool:
        return bool(number and self.lanes) and (number - 1) % self.lanes in self.early_lanes


class Schedule(Document):
    """The schedule is the part of the `plan` unit's result that a scheduler reads."""

    stages: list[Stage]


class Outcome(LedgerDocument):
    """The outcome is the result of the `publish` unit."""

    status: Literal["succeeded", "rejected"]
    verdict: Verdict | None
    output: Output | None
    error: Failure | None
