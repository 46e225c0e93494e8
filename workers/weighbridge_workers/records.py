"""What the ledger keeps of a job."""

import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError

from weighbridge.contract.job import (
    Event,
    EventType,
    Failure,
    Job,
    Progress,
    StageName,
    Status,
    Waiting,
)
from weighbridge.contract.versions import SCHEMA_VERSION, NewerFormatError, SchemaVersion
from weighbridge.stages.protocol import JobContext, Outcome, Stage, UnitResult

CPU_QUEUE = "cpu"
GPU_QUEUE = "gpu"
QUEUES = (CPU_QUEUE, GPU_QUEUE)
EVERY_JOB_TAG = "all"
ABANDON_TAG = f"stage:{StageName.ABANDON}"
UNFINISHED_JOBS = "unfinished_jobs"

ChoreName = Literal["archive", "webhook"]

_log = logging.getLogger(__name__)


def first_id_at(seconds: float) -> str:
    return f"{max(0, int(seconds * 1e6)):013x}"


def new_job_id() -> str:
    """Ids sort by age, so an id is also a listing's cursor."""
    return first_id_at(time.time()) + secrets.token_hex(4)


def status_tag(status: Status) -> str:
    return f"status:{status}"


def label_tag(label: str) -> str:
    """`label` is `name=value`."""
    return f"label:{label}"


def worker_tag(worker_id: str) -> str:
    return f"worker:{worker_id}"


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


class UnitName(NamedTuple):
    job_id: str
    stage: str
    number: int


class _Stored(BaseModel):
    # In a rolling upgrade, this release rewrites records that hold a later release's fields.
    model_config = ConfigDict(extra="allow")


class Unit(_Stored):
    state: Literal["queued", "running", "resting"] = "queued"
    """A unit rests between a passing fault and its next attempt."""

    queue: str = CPU_QUEUE
    since: float = 0
    """When it entered its state."""

    due: float
    """When the reaper next looks at it. For a running unit, the end of its lease."""

    attempts: int = 0
    token: str | None = None
    worker: str | None = None
    done_bytes: int = 0
    passing_faults: int = 0
    """How many of its attempts ended in one. Time limits these, and a count limits the others."""

    outage_seconds: float = 0
    """How long it has rested, or failed without progress, since a unit of its job finished."""

    cause: str | None = None
    """Why it rests."""


class Pause(_Stored):
    """A wait that a server asked for. None of the job's units starts before it is over."""

    until: float
    cause: str


class Abort(_Stored):
    """How the job will end, once its units have stopped and `abandon` has run."""

    status: Literal["failed", "cancelled"]
    error: Failure | None
    stage: str


class Chore(_Stored):
    """What remains to be done for a job that has ended."""

    due: float
    attempts: int = 0


class Idempotency(_Stored):
    """Hashes, of the caller's key and of what was asked under it."""

    key: str
    request: str

    @property
    def tag(self) -> str:
        return f"key:{self.key}"


class JobRecord(_Stored):
    """Times are in seconds on the store's clock, which all workers share."""

    schema_version: SchemaVersion = SCHEMA_VERSION
    context: JobContext
    idempotency: Idempotency | None = None
    stage: Stage
    stage_entered_at: float = 0
    units: dict[int, Unit] = {}
    """The unfinished units of `stage`, but for those in `backlog`."""

    backlog: list[int] = []
    """Units that are not in line yet, so that other jobs get their turns."""

    later_stages: list[Stage] = []
    committed_bytes: int = 0
    total_bytes: int = 0
    pause: Pause | None = None
    abort: Abort | None = None
    outcome: Outcome | None = None
    chores: dict[ChoreName, Chore] = {}
    recheck: Chore | None = None
    """The chore of looking whether a job that failed has published, which `abandon` could not tell.

    Earlier releases cannot read a new name in `chores`.
    """

    event_count: int = 0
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
    def due(self) -> float | None:
        """Of its units while it runs, and of its chores once it has ended."""
        units = [unit.due for unit in self.units.values()]
        chores = filter(None, [*self.chores.values(), self.recheck])
        return min(units or [chore.due for chore in chores], default=None)

    def tags(self) -> set[str]:
        """The listings that hold this job."""
        labels = self.context.request.labels.items()
        return {
            EVERY_JOB_TAG,
            status_tag(self.status),
            *(label_tag(f"{name}={value}") for name, value in labels),
            *(worker_tag(unit.worker) for unit in self.units.values() if unit.worker),
            *([self.idempotency.tag] if self.idempotency else []),
            *([ABANDON_TAG] if self.units and self.stage.name == StageName.ABANDON else []),
        }

    def load(self) -> dict[str, float]:
        """This job's share of the ledger's counts of unfinished work."""
        counts: dict[str, float] = defaultdict(float)
        for unit in self.units.values():
            counts[f"{'running' if unit.state == 'running' else 'waiting'}/{unit.queue}"] += 1
        if self.units:
            newest = max(self.units.values(), key=lambda unit: (unit.state == "queued", unit.since))
            counts[f"waiting/{newest.queue}"] += len(self.backlog)
            counts[UNFINISHED_JOBS] = 1
        return counts

    @property
    def is_waiting(self) -> bool:
        states = {unit.state for unit in self.units.values()}
        return "resting" in states or states == {"queued"}

    def to_job(self, served_queues: Collection[str] = QUEUES) -> Job:
        ending = (self.outcome or self.abort) if self.finished_at is not None else None
        under_way = sum(min(u.done_bytes, self.stage.unit_bytes[n]) for n, u in self.units.items())
        return Job(
            id=self.context.id,
            status=self.status,
            verdict=self.outcome.verdict if self.outcome else None,
            request=self.context.request,
            retry_of=self.context.retry_of,
            progress=Progress(
                stage=ending.stage if isinstance(ending, Abort) else self.stage.name,
                done_bytes=self.committed_bytes + under_way,
                total_bytes=self.total_bytes,
            ),
            waiting_for=self._waiting_for(served_queues) if self.is_waiting else None,
            output=self.outcome.output if self.outcome else None,
            error=ending.error if ending else None,
            created_at=moment(self.created_at),
            started_at=None if self.started_at is None else moment(self.started_at),
            finished_at=None if self.finished_at is None else moment(self.finished_at),
        )

    def _waiting_for(self, served_queues: Collection[str]) -> Waiting:
        unit = min(self.units.values(), key=lambda unit: (unit.state != "resting", unit.due))
        queue = unit.queue
        if unit.state == "resting":
            cause = unit.cause or "it met a passing fault"
            message = f"{self.stage.name} waits until {moment(unit.due):%H:%M:%S} UTC: {cause}"
            return Waiting(code="next_attempt", queue=queue, message=message)
        if (
            queue not in served_queues and self.stage.name != StageName.ABANDON
        ):  # The API runs that one.
            message = (
                f"no worker serves the {queue} queue; "
                f"start one with `weighbridge worker --queues {queue}`"
            )
            return Waiting(code="no_worker", queue=queue, message=message)
        message = f"{self.stage.name} is in line for a free worker on the {queue} queue"
        return Waiting(code="free_worker", queue=queue, message=message)


def read_record(text: str) -> JobRecord:
    try:
        return JobRecord.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        raise NewerFormatError(
            f"a job's record cannot be read at {'.'.join(map(str, problem['loc']))} "
            f"({problem['msg']}); if a later release of Weighbridge wrote it, upgrade to that",
        ) from None


def readable_records(texts: Iterable[str]) -> list[JobRecord]:
    """Returns the records that this release can read, so that no other breaks a listing."""
    records = []
    for text in texts:
        try:
            records.append(read_record(text))
        except NewerFormatError as error:
            _log.warning("a listing leaves a job out: %s", error)
    return records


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
    served_queues: Collection[str] = ()
    workers_can_join: bool = True
    results: dict[UnitName, UnitResult] = field(default_factory=dict)
    """Stored with the record but apart from it, since every heartbeat rewrites the record."""

    events: list[Event] = field(default_factory=list)
    """Likewise."""

    counts: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Added to the ledger's counts, which all jobs share."""

    messages: list[Message] = field(default_factory=list)
    """Sent once the step is stored."""

    is_restored: bool = False
    """Whether `record` and `events` replace all that the ledger holds of the job."""

    def note(self, kind: EventType, message: str, **fields: Any) -> None:
        self.record.event_count += 1
        number, at = self.record.event_count, moment(self.now)
        self.events.append(Event(number=number, at=at, type=kind, message=message, **fields))
