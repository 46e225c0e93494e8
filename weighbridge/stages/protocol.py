"""What a scheduler needs to know to run a job's units. Importing this loads no format or kernel.

A job starts with the unit `plan`, whose result names the stages that follow. Stages run one after
another, and the units of one stage in any order, at once, on any machine. A unit may be killed and
run again. The last stage is `publish`: a job that has reached it can no longer be cancelled. A job
that fails or is cancelled runs the unit `abandon`, which clears its destination. If it finds the
job published after all, its result is the `Outcome`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from pydantic import ConfigDict

from weighbridge.contract.document import Document
from weighbridge.contract.job import Failure, Output, StageName
from weighbridge.contract.report import Verdict
from weighbridge.contract.versions import SparseRequest

EXCLUSIVE_STAGES = (StageName.PLAN, StageName.STORE, StageName.PUBLISH, StageName.ABANDON)
"""They change what the destination shows, so a scheduler must never let two attempts overlap."""

ENDED_NAME = "ended.json"
"""A service keeps an ended job's record under this name in the job's workspace."""


UnitResult = dict[str, Any]
"""A small JSON object. Anything large is put in the job's workspace."""

Results = Mapping[str, Sequence[UnitResult]]
"""The committed results of finished stages: by stage, then in the order of their units."""

OnProgress = Callable[[int], None]
"""Told of each further number of bytes that a unit has done."""


class LedgerDocument(Document):
    """A part of a job's record. A later release's fields survive when the record is rewritten."""

    model_config = ConfigDict(extra="allow")


class JobContext(LedgerDocument):
    id: str
    request: SparseRequest
    """With absolute paths."""

    destination: str
    workspace: str
    """A folder or prefix of the job's own, which every worker reaches. It keeps the report."""

    allow: tuple[str, ...] | None = None
    """The folders and URI prefixes that the job may reach; None allows all."""

    owner: str | None = None
    """For a job that dies with one process, `claims.this_process()`: its claim dies too."""

    retry_of: str | None = None
    receipts: str | None = None
    """For a job that can be retried, a folder that notes its finished shards. Retries share it."""

    keeps_shards: bool = False
    """Set once the job has failed, for `abandon` to leave those shards to a retry."""


class Stage(LedgerDocument):
    name: str
    unit_bytes: list[int]
    """Each unit's share of the job's progress."""

    needs_gpu: bool = False
    prefers_gpu: bool = False
    """It goes to a GPU worker if one is alive."""

    @classmethod
    def on(cls, device: str, name: str, unit_bytes: list[int]) -> "Stage":
        """A stage that gains from a GPU, under a request's `device`."""
        needs, prefers = device == "gpu", device == "auto"
        return cls(name=name, unit_bytes=unit_bytes, needs_gpu=needs, prefers_gpu=prefers)


class Schedule(Document):
    """The part of the `plan` unit's result that a scheduler reads."""

    stages: list[Stage]


class Outcome(LedgerDocument):
    """The result of the `publish` unit."""

    status: Literal["succeeded", "rejected"]
    verdict: Verdict | None
    output: Output | None
    error: Failure | None
