"""Every way in which a job's record can change. A store runs each one atomically.

plan -> the planned stages -> publish -> succeeded or rejected
  |            |                 |
  +------------+-----------------+-> running units stop -> abandon -> failed or cancelled
"""

from collections.abc import Collection
from typing import Literal

from weighbridge.errors import WeighbridgeError
from weighbridge.job import Failure
from weighbridge.stages.protocol import (
    ABANDON,
    PLAN,
    PUBLISH,
    JobContext,
    Outcome,
    Schedule,
    Stage,
    UnitResult,
)
from weighbridge_workers.records import Abort, Change, JobRecord, Message, Unit, UnitName

LEASE_SECONDS = 15.0
REMINDER_SECONDS = 5.0
REST_SECONDS = 2.0
MAX_ATTEMPTS = 3

Retry = Literal["now", "later", "never"]


class JobStateError(WeighbridgeError):
    """The job is not in a state that allows this."""


def submit(context: JobContext, now: float) -> Change:
    stage = Stage(name=PLAN, unit_bytes=[0])
    change = Change(JobRecord(context=context, stage=stage, created_at=now), now)
    _enter(change, stage)
    return change


def claim(change: Change, name: UnitName, token: str) -> int | None:
    """Returns the attempt's number. It counts now, as a worker that dies can report nothing."""
    record = change.record
    unit = _find(record, name)
    if unit is None or unit.state != "queued":
        return None
    unit.state, unit.token, unit.due = "running", token, change.now + LEASE_SECONDS
    unit.attempts += 1
    if record.started_at is None:
        record.started_at = change.now
    return unit.attempts


def renew(change: Change, name: UnitName, token: str, done_bytes: int) -> bool:
    """False tells the worker to stop the unit and hand it back."""
    record = change.record
    unit = _held(record, name, token)
    if unit is None or _is_draining(record):
        return False
    unit.due = change.now + LEASE_SECONDS
    unit.done_bytes = min(done_bytes, record.stage.unit_bytes[name.number])
    return True


def commit(change: Change, name: UnitName, token: str, result: UnitResult) -> bool:
    record = change.record
    if _held(record, name, token) is None:
        return False
    change.results[name] = result
    record.committed_bytes += record.stage.unit_bytes[name.number]
    if name.stage == PLAN:
        record.later_stages = list(Schedule.model_validate(result).stages)
        record.total_bytes = sum(sum(stage.unit_bytes) for stage in record.later_stages)
    elif name.stage == PUBLISH:
        record.outcome = Outcome.model_validate(result)
    _remove(change, name.number)
    return True


def fail(change: Change, name: UnitName, token: str, error: Failure, retry: Retry) -> None:
    if _held(change.record, name, token):
        _end_attempt(change, name.number, error, retry)


def hand_back(change: Change, name: UnitName, token: str) -> None:
    """The worker stopped the unit through no fault of the unit's, so the attempt is not counted."""
    unit = _held(change.record, name, token)
    if unit is None:
        return
    if _is_draining(change.record):
        _remove(change, name.number)
    else:
        unit.attempts -= 1
        _enqueue(change, name.number, urgent=True)


def cancel(change: Change) -> None:
    record = change.record
    if record.finished_at is not None and record.status != "cancelled":
        raise JobStateError("job_ended", f"the job has already ended as {record.status}")
    if record.abort:
        return
    if record.stage.name == PUBLISH:
        raise JobStateError("job_publishing", "the job is being published; it is too late")
    _abort(change, "cancelled", None)


def reap(change: Change, expire_leases: bool, empty_queues: Collection[str]) -> None:
    record = change.record
    stage = record.stage
    for number, unit in list(record.units.items()):
        # Ending one attempt may abort the job, which drops other units or leaves the stage.
        if unit.due > change.now or record.stage is not stage or number not in record.units:
            continue
        if unit.state == "running":
            if expire_leases:
                error = Failure(code="worker_lost", message="its worker stopped answering")
                _end_attempt(change, number, error, "now")
        elif unit.state == "resting" or record.queue in empty_queues:
            _enqueue(change, number, urgent=True)
        else:
            # Its message may still be in line, and sending another would multiply the backlog.
            unit.due = change.now + REMINDER_SECONDS


def _find(record: JobRecord, name: UnitName) -> Unit | None:
    return record.units.get(name.number) if record.stage.name == name.stage else None


def _held(record: JobRecord, name: UnitName, token: str) -> Unit | None:
    unit = _find(record, name)
    return unit if unit and unit.token == token else None


def _is_draining(record: JobRecord) -> bool:
    """`abandon` must wait for running units, or they could write after it has cleared up."""
    return record.abort is not None and record.stage.name != ABANDON


def _enter(change: Change, stage: Stage) -> None:
    change.record.stage = stage
    change.record.units = {number: Unit(due=change.now) for number in range(len(stage.unit_bytes))}
    for number in change.record.units:
        _enqueue(change, number, urgent=stage.name == ABANDON)


def _enqueue(change: Change, number: int, urgent: bool) -> None:
    record = change.record
    attempts = record.units[number].attempts
    record.units[number] = Unit(due=change.now + REMINDER_SECONDS, attempts=attempts)
    name = UnitName(record.context.id, record.stage.name, number)
    change.messages.append(Message(name, record.queue, urgent))


def _end_attempt(change: Change, number: int, error: Failure, retry: Retry) -> None:
    record = change.record
    attempts = record.units[number].attempts
    if retry != "never" and attempts < MAX_ATTEMPTS and not _is_draining(record):
        if retry == "now":
            _enqueue(change, number, urgent=True)
        else:
            due = change.now + REST_SECONDS * attempts**2
            record.units[number] = Unit(state="resting", due=due, attempts=attempts)
    elif record.abort:
        _remove(change, number)  # The first cause stands, even if `abandon` fails too.
    else:
        if retry != "never":
            message = f"{record.stage.name} failed {attempts} times, last because: {error.message}"
            error = Failure(code=error.code, message=message)
        del record.units[number]
        _abort(change, "failed", error)


def _abort(change: Change, status: Literal["failed", "cancelled"], error: Failure | None) -> None:
    record = change.record
    record.abort = Abort(status=status, error=error, stage=record.stage.name)
    record.units = {n: unit for n, unit in record.units.items() if unit.state == "running"}
    _advance(change)


def _remove(change: Change, number: int) -> None:
    del change.record.units[number]
    _advance(change)


def _advance(change: Change) -> None:
    record = change.record
    if record.units:
        return
    # A job that never started has nothing to clear, and must not need a worker to be cancelled.
    if record.outcome or record.stage.name == ABANDON or record.started_at is None:
        record.finished_at = change.now
    elif record.abort:
        _enter(change, Stage(name=ABANDON, unit_bytes=[0]))
    else:
        _enter(change, record.later_stages.pop(0))
