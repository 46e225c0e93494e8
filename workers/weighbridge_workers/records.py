"""What the ledger keeps of a job."""

import secrets
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from pydantic import BaseModel

from weighbridge.job import Failure, Job, Progress, Status
from weighbridge.stages.protocol import JobContext, Outcome, Stage, UnitResult

CPU_QUEUE = "cpu"
GPU_QUEUE = "gpu"
QUEUES = (CPU_QUEUE, GPU_QUEUE)
EVERY_JOB_TAG = "all"


def new_job_id() -> str:
    """Ids sort by age, so an id is also a listing's cursor."""
    return f"{time.time_ns() // 1000:013x}{secrets.token_hex(4)}"


def status_tag(status: Status) -> str:
    return f"status:{status}"


def label_tag(label: str) -> str:
    """`label` is `name=value`."""
    return f"label:{label}"


class UnitName(NamedTuple):
    job_id: str
    stage: str
    number: int


class Unit(BaseModel):
    state: Literal["queued", "running", "resting"] = "queued"
    """A unit rests between a passing fault and its next attempt."""

    due: float
    """When the reaper next looks at it. For a running unit, the end of its lease."""

    attempts: int = 0
    token: str | None = None
    done_bytes: int = 0


class Abort(BaseModel):
    """How the job will end, once its units have stopped and `abandon` has run."""

    status: Literal["failed", "cancelled"]
    error: Failure | None
    stage: str


class JobRecord(BaseModel):
    """Times are in seconds on the store's clock, which all workers share."""

    schema_version: int = 1
    context: JobContext
    stage: Stage
    units: dict[int, Unit] = {}
    """The unfinished units of `stage`."""

    later_stages: list[Stage] = []
    committed_bytes: int = 0
    total_bytes: int = 0
    abort: Abort | None = None
    outcome: Outcome | None = None
    created_at: float
    started_at: float | None = None
    finished_at: float | None = None

    @property
    def status(self) -> Status:
        ending = self.outcome or self.abort
        if ending and self.finished_at is not None:
            return ending.status
        return "queued" if self.started_at is None else "running"

    @property
    def queue(self) -> str:
        return GPU_QUEUE if self.stage.needs_gpu else CPU_QUEUE

    @property
    def due(self) -> float | None:
        return min((unit.due for unit in self.units.values()), default=None)

    def tags(self) -> set[str]:
        """The listings that hold this job."""
        labels = self.context.request.labels.items()
        label_tags = {label_tag(f"{name}={value}") for name, value in labels}
        return {EVERY_JOB_TAG, status_tag(self.status), *label_tags}

    def to_job(self) -> Job:
        ending = (self.outcome or self.abort) if self.finished_at is not None else None
        return Job(
            id=self.context.id,
            status=self.status,
            verdict=self.outcome.verdict if self.outcome else None,
            request=self.context.request,
            progress=Progress(
                stage=ending.stage if isinstance(ending, Abort) else self.stage.name,
                done_bytes=self.committed_bytes + sum(u.done_bytes for u in self.units.values()),
                total_bytes=self.total_bytes,
            ),
            output=self.outcome.output if self.outcome else None,
            error=ending.error if ending else None,
            created_at=datetime.fromtimestamp(self.created_at, UTC),
            started_at=_moment(self.started_at),
            finished_at=_moment(self.finished_at),
        )


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


class Message(NamedTuple):
    """Tells workers that a unit may be claimed. It can be lost or doubled without harm."""

    unit: UnitName
    queue: str
    urgent: bool


@dataclass
class Change:
    """One atomic step: a transition edits `record` in place and adds to the rest."""

    record: JobRecord
    now: float
    results: dict[UnitName, UnitResult] = field(default_factory=dict)
    """Stored with the record but apart from it, since every heartbeat rewrites the record."""

    messages: list[Message] = field(default_factory=list)
    """Sent once the step is stored."""
