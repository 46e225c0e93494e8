"""Every way in which an unfinished job's record can change. A store runs each one atomically.

plan -> the planned stages -> publish -> succeeded or rejected
  |            |                 |
  +------------+-----------------+-> running units stop -> abandon -> failed or cancelled

If `abandon` finds that the job has published after all, the job succeeds.
"""

import math
from collections.abc import Collection
from typing import Literal

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import WeighbridgeError
from weighbridge.contract.job import EventType, Failure, StageName
from weighbridge.stages.protocol import JobContext, Outcome, Schedule, Stage, UnitResult
from weighbridge_workers import line, outages
from weighbridge_workers.outages import Patience
from weighbridge_workers.records import (
    GPU_QUEUE,
    QUEUES,
    Abort,
    Change,
    Chore,
    JobRecord,
    Unit,
    UnitName,
)

LEASE_SECONDS = 15.0
MAX_ATTEMPTS = 3
"""For crashes, stalls and lost workers. Attempts that meet an outage are limited by time."""

MAX_CLOSING_ATTEMPTS = 6
"""For `publish` and `abandon`. Giving up on those leaves a destination at odds with its job."""

STAGE_SECONDS_BOUNDS = (1, 3, 10, 30, 100, 300, 1000, 3000, 10000, float("inf"))


Retry = Literal["now", "never"] | Patience


class JobStateError(WeighbridgeError):
    """The job is not in a state that allows this."""


def submit(context: JobContext, now: float) -> Change:
    stage = Stage(name=StageName.PLAN, unit_bytes=[0])
    change = Change(JobRecord(context=context, stage=stage, created_at=now), now)
    again = f" as a retry of {context.retry_of}" if context.retry_of else ""
    change.note("submitted", f"submitted{again}")
    _enter(change, stage)
    return change


def claim(change: Change, name: UnitName, token: str, worker: str | None) -> int | None:
    """Returns the attempt's number. It counts now, as a worker that dies can report nothing."""
    record = change.record
    unit = _find(record, name)
    if unit is None or unit.state != "queued":
        return None
    unit.state, unit.since, unit.due = "running", change.now, change.now + LEASE_SECONDS
    unit.token, unit.worker = token, worker
    unit.attempts += 1
    if record.started_at is None:
        record.started_at = change.now
    _note(change, name.number, "unit_started", "started")
    line.fill(change)
    return unit.attempts


def renew(change: Change, name: UnitName, token: str, done_bytes: int) -> bool:
    """False tells the worker to stop the unit and hand it back."""
    record = change.record
    unit = _held(record, name, token)
    if unit is None or _is_draining(record):
        return False
    unit.due = change.now + LEASE_SECONDS
    unit.done_bytes = done_bytes
    return True


def commit(change: Change, name: UnitName, token: str, result: UnitResult) -> bool:
    record = change.record
    unit = _held(record, name, token)
    if unit is None:
        return False
    change.results[name] = result
    size = record.stage.unit_bytes[name.number]
    record.committed_bytes += size
    if result.get("reused"):
        _note(change, name.number, "unit_reused", "was taken over from the job that failed")
    else:
        _note(change, name.number, "unit_finished", f"finished in {change.now - unit.since:.1f} s")
        change.counts[f"bytes/{name.stage}"] += size
        change.counts[f"unit_seconds/{name.stage}"] += change.now - unit.since
    if name.stage == StageName.PLAN:
        record.later_stages = list(Schedule.model_validate(result).stages)
        record.total_bytes = sum(sum(stage.unit_bytes) for stage in record.later_stages)
    elif name.stage == StageName.PUBLISH:
        record.outcome = Outcome.model_validate(result)
    elif name.stage == StageName.ABANDON and result:
        _succeed_after_all(change, Outcome.model_validate(result))
    outages.note_success(change)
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
        _note(change, name.number, "unit_stopped", "was stopped")
        _remove(change, name.number)
    else:
        _note(change, name.number, "unit_stopped", "was handed back for another worker")
        unit.attempts -= 1
        line.enqueue(change, name.number, urgent=True)


def cancel(change: Change, lost_writes_at: float = 0) -> None:
    record = change.record
    if record.finished_at is not None and record.status != "cancelled":
        raise JobStateError(ErrorCode.JOB_ENDED, f"the job has already ended as {record.status}")
    if record.abort:
        return
    if record.stage.name == StageName.PUBLISH:
        raise JobStateError(ErrorCode.JOB_PUBLISHING, "the job is being published; it is too late")
    change.note("cancel_requested", "cancelling")
    if record.started_at is None and lost_writes_at > record.created_at:
        record.started_at = change.now  # It may have started, and then holds its destination.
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
                error = Failure(code=ErrorCode.WORKER_LOST, message="its worker stopped answering")
                _end_attempt(change, number, error, "now")
        elif unit.state == "resting" or unit.queue in empty_queues:
            line.enqueue(change, number, urgent=True)
        elif expire_leases and unit.queue == GPU_QUEUE != line.queue_for(change):
            line.enqueue(change, number, urgent=True)  # The last GPU worker has gone.
        else:
            line.remind(change, number)


def recover(change: Change) -> None:
    """For when every worker and every message is known to be gone."""
    for unit in change.record.units.values():
        if unit.state != "resting":
            unit.due = change.now
    reap(change, expire_leases=True, empty_queues=QUEUES)


def revive(change: Change, reruns: bool, was_cancelled: bool, has_published: bool) -> None:
    """Takes up a job of which only the submission is known: it starts again, or is abandoned."""
    record = change.record
    record.started_at = change.now
    change.note("unit_stopped", "its progress was lost with the ledger", code=ErrorCode.LEDGER_LOST)
    if was_cancelled:
        cancel(change)
    elif has_published or not reruns:
        message = "the ledger was lost while the job ran; retry the job"
        _abort(change, "failed", Failure(code=ErrorCode.LEDGER_LOST, message=message))
    # A unit from before the loss may still be writing, until its lease ends.
    cause = "the ledger lost the job, and its earlier work must stop first"
    line.rest(change, 0, change.now + (0 if has_published else LEASE_SECONDS), cause)
    change.messages.clear()


def note_recheck(change: Change, outcome: Outcome | None) -> None:
    """Makes a job succeed that ended otherwise while its published result could not be read."""
    change.record.recheck = None
    if outcome and change.record.outcome is None:
        _succeed_after_all(change, outcome)
        end(change)


def _succeed_after_all(change: Change, outcome: Outcome) -> None:
    record = change.record
    record.outcome, record.abort = outcome, None
    record.stage, record.committed_bytes = (
        Stage(name=StageName.PUBLISH, unit_bytes=[0]),
        record.total_bytes,
    )


def _find(record: JobRecord, name: UnitName) -> Unit | None:
    return record.units.get(name.number) if record.stage.name == name.stage else None


def _held(record: JobRecord, name: UnitName, token: str) -> Unit | None:
    unit = _find(record, name)
    return unit if unit and unit.token == token else None


def _is_draining(record: JobRecord) -> bool:
    """`abandon` must wait for running units, or they could write after it has cleared up."""
    return record.abort is not None and record.stage.name != StageName.ABANDON


def _note(change: Change, number: int, kind: EventType, what: str, code: str | None = None) -> None:
    stage, unit = change.record.stage, change.record.units[number]
    count = len(stage.unit_bytes)
    subject = f"{stage.name} {number + 1} of {count}" if count > 1 else stage.name
    change.note(
        kind,
        f"{subject} {what}",
        stage=stage.name,
        unit=number,
        attempt=unit.attempts,
        worker=unit.worker,
        code=code,
    )


def _enter(change: Change, stage: Stage) -> None:
    record = change.record
    record.stage, record.stage_entered_at = stage, change.now
    record.backlog = list(range(len(stage.unit_bytes)))
    line.fill(change)


def _end_attempt(change: Change, number: int, error: Failure, retry: Retry) -> None:
    record = change.record
    _note(change, number, "unit_failed", f"failed: {error.message}", error.code)
    change.counts[f"failures/{error.code}"] += 1
    if retry != "never" and not _is_draining(record):
        account = _try_again(change, number, error, retry)
        if account is None:
            return
        message = f"{record.stage.name} {account}, last because: {error.message}"
        error = Failure(code=error.code, message=message)
    if record.stage.name == StageName.ABANDON and _may_have_published(record.abort):
        record.recheck = Chore(due=change.now)
    if record.abort:
        _remove(change, number)  # The first cause stands, even if `abandon` fails too.
    else:
        del record.units[number]
        _abort(change, "failed", error)


def _try_again(change: Change, number: int, error: Failure, retry: Retry) -> str | None:
    """Schedules the unit's next attempt, or returns why it gets none."""
    record = change.record
    if isinstance(retry, Patience):
        # Such a job cannot end truthfully before its destination can be read.
        if _may_have_published(record.abort):
            retry = retry._replace(outage_seconds=math.inf)
        return outages.wait_out(change, number, error.message, retry)
    unit = record.units[number]
    failures = unit.attempts - unit.passing_faults
    limit = (
        MAX_CLOSING_ATTEMPTS
        if record.stage.name in (StageName.PUBLISH, StageName.ABANDON)
        else MAX_ATTEMPTS
    )
    if failures >= limit:
        return f"failed {failures} times"
    line.enqueue(change, number, urgent=True)
    return None


def _may_have_published(abort: Abort | None) -> bool:
    if abort is None:
        return False
    return abort.stage == StageName.PUBLISH or (
        abort.error is not None and abort.error.code == ErrorCode.LEDGER_LOST
    )


def _abort(change: Change, status: Literal["failed", "cancelled"], error: Failure | None) -> None:
    record = change.record
    record.abort = Abort(status=status, error=error, stage=record.stage.name)
    if error and error.code != ErrorCode.FILE_CHANGED:
        record.context = record.context.model_copy(update={"keeps_shards": True})
    record.units = {n: unit for n, unit in record.units.items() if unit.state == "running"}
    record.backlog, record.pause = [], None
    _advance(change)


def _remove(change: Change, number: int) -> None:
    del change.record.units[number]
    _advance(change)


def _advance(change: Change) -> None:
    record = change.record
    if record.units:
        return
    if not record.abort:
        _time_stage(change)
    # A job that never started has nothing to clear, and must not need a worker to be cancelled.
    if record.outcome or record.stage.name == StageName.ABANDON or record.started_at is None:
        end(change)
    elif record.abort:
        _enter(change, Stage(name=StageName.ABANDON, unit_bytes=[0]))
    else:
        _enter(change, record.later_stages.pop(0))


def _time_stage(change: Change) -> None:
    name, seconds = change.record.stage.name, change.now - change.record.stage_entered_at
    bound = next(bound for bound in STAGE_SECONDS_BOUNDS if seconds <= bound)
    change.counts[f"stage_seconds/{name}"] += seconds
    change.counts[f"stages/{name}/{bound}"] += 1


def end(change: Change) -> None:
    record = change.record
    record.finished_at = change.now
    record.later_stages = []
    record.chores["archive"] = Chore(due=change.now + line.REMINDER_SECONDS)
    if record.context.request.webhook:
        record.chores["webhook"] = Chore(due=change.now)
    job = record.to_job()
    cause = f": {job.error.message}" if job.error else ""
    change.note("ended", f"{job.status}{cause}", code=job.error and job.error.code)
    change.counts[f"jobs/{job.status}/{job.verdict or 'none'}"] += 1
    if job.output:
        change.counts["published_bytes"] += sum(file.size for file in job.output.files)
