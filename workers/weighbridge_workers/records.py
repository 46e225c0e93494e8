"""The record that the ledger keeps of a job, and the `Change` by which it is edited."""

import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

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

FollowUpName = Literal["archive", "webhook"]

_log = logging.getLogger(__name__)


def first_id_at(seconds: float) -> str:
    return f"{max(0, int(seconds * 1e6)):013x}"


def new_job_id() -> str:
    """Returns an id. Ids sort by age, so an id is also a listing's cursor."""
    return first_id_at(time.time()) + secrets.token_hex(4)


def status_tag(status: Status) -> str:
    return f"status:{status}"


def label_tag(label: str) -> str:
    """Returns the tag of a label that is written as `name=value`."""
    return f"label:{label}"


def worker_tag(worker_id: str) -> str:
    return f"worker:{worker_id}"


def utc_datetime(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


class UnitName(NamedTuple):
    job_id: str
    stage: str
    number: int


class _Stored(BaseModel):
    # In a rolling upgrade, this release rewrites records that hold a later release's fields.
    model_config = ConfigDict(extra="allow", serialize_by_alias=True)


class Unit(_Stored):
    state: Literal["queued", "running", "resting"] = "queued"
    """A unit rests between a passing fault and its next attempt."""

    queue: str = CPU_QUEUE
    since: float = 0
    """The unit entered its state at this time."""

    due: float
    """The reaper next looks at the unit at this time, which ends a running unit's lease."""

    attempts: int = 0
    token: str | None = None
    worker: str | None = None
    done_bytes: int = 0
    passing_faults: int = 0
    """This many attempts met an outage. Time limits these, and a count limits the others."""

    outage_seconds: float = 0
    """The unit has rested, or failed without progress, this long since another unit finished."""

    cause: str | None = None
    """The cause says why the unit rests."""


class EarlyWork(_Stored):
    """Early work is that of a later stage whose early lanes run beside the present stage.

    An earlier release passes over it, and starts that stage afresh when its turn comes.
    """

    stage: Stage
    units: dict[int, Unit] = {}
    backlog: list[int] = []


class Pause(_Stored):
    """A pause is a wait that a server asked for. None of the job's units starts during it."""

    until: float
    cause: str


class Abort(_Stored):
    """An abort says how the job will end, once its units have stopped and `abandon` has run."""

    status: Literal["failed", "cancelled"]
    error: Failure | None
    stage: str


class FollowUp(_Stored):
    """A follow-up is work that remains to be done for a job that has ended."""

    due: float
    attempts: int = 0


class Idempotency(_Stored):
    """The fields are hashes of the caller's key and of the request that came with it."""

    key: str
    request: str

    @property
    def tag(self) -> str:
        return f"key:{self.key}"


class JobRecord(_Stored):
    """A record's times are in seconds on the store's clock, which all workers share."""

    schema_version: SchemaVersion = SCHEMA_VERSION
    context: JobContext
    idempotency: Idempotency | None = None
    stage: Stage
    stage_entered_at: float = 0
    units: dict[int, Unit] = {}
    """These are the unfinished units of `stage`, but for those in `backlog`."""

    backlog: list[int] = []
    """These units are not queued yet: they need others, or other jobs get their turns."""

    later_stages: list[Stage] = []
    early_work: EarlyWork | None = None
    committed_bytes: int = 0
    total_bytes: int = 0
    pause: Pause | None = None
    abort: Abort | None = None
    outcome: Outcome | None = None
    follow_ups: dict[FollowUpName, FollowUp] = Field({}, alias="chores")
    recheck: FollowUp | None = None
    """This follow-up looks whether a failed job has published, which `abandon` could not tell.

    Earlier releases cannot read a new name in `follow_ups`.
    """

    event_count: int = 0
    created_at: float
    started_at: float | None = None
    finished_at: float | None = None

    @property
    def works(self) -> list["Work"]:
        """Returns the work of the present stage, which the record itself holds, and early work."""
        early = self.early_work
        is_ahead = early and any(stage.name == early.stage.name for stage in self.later_stages)
        return [self, early] if early and is_ahead and not self.abort else [self]

    def work_of(self, stage: str) -> "Work | None":
        return next((work for work in self.works if work.stage.name == stage), None)

    def open_units(self) -> list[tuple["Work", int, Unit]]:
        """Returns each unit that is queued, running or resting, with its work and its number."""
        return [(work, *numbered) for work in self.works for numbered in work.units.items()]

    @property
    def status(self) -> Status:
        ending = self.outcome or self.abort
        if ending and self.finished_at is not None:
            return ending.status
        return "queued" if self.started_at is None else "running"

    @property
    def due(self) -> float | None:
        """Returns when the job's next unit is due or, once it has ended, its next follow-up."""
        if self.units:
            return min(unit.due for *_, unit in self.open_units())
        follow_ups = [*self.follow_ups.values(), self.recheck]
        return min((follow_up.due for follow_up in follow_ups if follow_up), default=None)

    def tags(self) -> set[str]:
        """Returns the tags of the listings that hold this job."""
        labels = self.context.request.labels.items()
        return {
            EVERY_JOB_TAG,
            status_tag(self.status),
            *(label_tag(f"{name}={value}") for name, value in labels),
            *(worker_tag(unit.worker) for *_, unit in self.open_units() if unit.worker),
            *([self.idempotency.tag] if self.idempotency else []),
            *([ABANDON_TAG] if self.units and self.stage.name == StageName.ABANDON else []),
        }

    def work_counts(self) -> dict[str, float]:
        """Returns this job's share of the ledger's counts of unfinished work."""
        counts: dict[str, float] = defaultdict(float)
        for *_, unit in self.open_units():
            kind = "running" if unit.state == "running" else "waiting"
            counts[f"{kind}/{unit.queue}"] += 1
        if self.units:
            newest = max(self.units.values(), key=lambda unit: (unit.state == "queued", unit.since))
            counts[f"waiting/{newest.queue}"] += len(ready_units(self))
            counts[UNFINISHED_JOBS] = 1
        return counts

    @property
    def is_waiting(self) -> bool:
        is_resting = any(unit.state == "resting" for unit in self.units.values())
        return is_resting or {unit.state for *_, unit in self.open_units()} == {"queued"}

    def to_job(self, served_queues: Collection[str] = QUEUES) -> Job:
        ending = (self.outcome or self.abort) if self.finished_at is not None else None
        under_way = sum(min(u.done_bytes, w.stage.unit_bytes[n]) for w, n, u in self.open_units())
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
            created_at=utc_datetime(self.created_at),
            started_at=None if self.started_at is None else utc_datetime(self.started_at),
            finished_at=None if self.finished_at is None else utc_datetime(self.finished_at),
        )

    def _waiting_for(self, served_queues: Collection[str]) -> Waiting:
        unit = min(self.units.values(), key=lambda unit: (unit.state != "resting", unit.due))
        queue = unit.queue
        if unit.state == "resting":
            cause = unit.cause or "it met a passing fault"
            message = (
                f"{self.stage.name} waits until {utc_datetime(unit.due):%H:%M:%S} UTC: {cause}"
            )
            return Waiting(code="next_attempt", queue=queue, message=message)
        # `abandon` needs no worker, as the API runs it too.
        if queue not in served_queues and self.stage.name != StageName.ABANDON:
            message = (
                f"no worker serves the {queue} queue; "
                f"start one with `weighbridge worker --queues {queue}`"
            )
            return Waiting(code="no_worker", queue=queue, message=message)
        message = f"{self.stage.name} is in line for a free worker on the {queue} queue"
        return Waiting(code="free_worker", queue=queue, message=message)


Work = JobRecord | EarlyWork
"""Either holds a stage, with its unfinished units."""


def ready_units(work: Work) -> list[int]:
    """Returns the units of the backlog that could start now."""
    stage = work.stage
    if not stage.lanes:
        return list(work.backlog)
    unfinished = {*work.backlog, *work.units}
    due = filter(stage.is_early, work.backlog) if isinstance(work, EarlyWork) else work.backlog
    return [number for number in due if unfinished.isdisjoint(stage.needs(number))]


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


class QueueMessage(NamedTuple):
    """A message tells workers that a unit may be claimed. Losing or doubling it does no harm."""

    unit: UnitName
    queue: str
    urgent: bool


@dataclass
class Change:
    """A change is one atomic step. A transition edits `record` in place and adds to the rest."""

    record: JobRecord
    now: float
    served_queues: Collection[str] = ()
    workers_can_join: bool = True
    results: dict[UnitName, UnitResult] = field(default_factory=dict)
    """Results and events are stored apart from the record, which every heartbeat rewrites."""

    events: list[Event] = field(default_factory=list)
    counts: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """These amounts are added to the ledger's counts, which all jobs share."""

    messages: list[QueueMessage] = field(default_factory=list)
    """The messages are sent once the step is stored."""

    is_restored: bool = False
    """If this is set, `record` and `events` replace all that the ledger holds of the job."""

    def add_event(self, kind: EventType, message: str, **fields: Any) -> None:
        self.record.event_count += 1
        number, at = self.record.event_count, utc_datetime(self.now)
        self.events.append(Event(number=number, at=at, type=kind, message=message, **fields))
