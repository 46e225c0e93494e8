"""Every way in which a job's record can change. A store runs each transition atomically.

plan -> the planned stages -> publish -> succeeded or rejected
  |            |                 |
  +------------+-----------------+-> running units stop -> abandon -> failed or cancelled

The early lanes of a planned stage run beside the stages before it. They write nothing to the
destination, so a job that is aborted just drops them.

If `abandon` finds that the job has published after all, the job succeeds. A job that has
ended changes only through its follow-ups.
"""

import math
from collections.abc import Callable, Collection
from typing import Literal

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import WeighbridgeError
from weighbridge.contract.job import EventType, Failure, StageName
from weighbridge.stages.protocol import JobContext, Outcome, Schedule, Stage, UnitResult
from weighbridge_workers import outages, queueing
from weighbridge_workers.outages import OutageWait
from weighbridge_workers.records import (
    GPU_QUEUE,
    QUEUES,
    Abort,
    Change,
    EarlyWork,
    FollowUp,
    Idempotency,
    JobRecord,
    UnitName,
    Work,
)

LEASE_SECONDS = 15.0
MAX_ATTEMPTS = 3
"""This limits crashes, stalls and lost workers. Time limits attempts that meet an outage."""

MAX_CLOSING_ATTEMPTS = 6
"""`publish` and `abandon` get more, as giving up leaves a destination at odds with its job."""

STAGE_SECONDS_BOUNDS = (1, 3, 10, 30, 100, 300, 1000, 3000, 10000, float("inf"))


Retry = Literal["now", "never"] | OutageWait


class JobStateError(WeighbridgeError):
    """The job is not in a state that allows this."""


def submit(context: JobContext, now: float, key: Idempotency | None = None) -> Change:
    stage = Stage(name=StageName.PLAN, unit_bytes=[0])
    change = Change(JobRecord(context=context, idempotency=key, stage=stage, created_at=now), now)
    again = f" as a retry of {context.retry_of}" if context.retry_of else ""
    change.add_event("submitted", f"submitted{again}")
    _enter(change, stage)
    return change


def claim(change: Change, name: UnitName, token: str, worker: str | None) -> int | None:
    """Returns the attempt's number. It counts now, as a worker that dies can report nothing."""
    record = change.record
    work = record.work_of(name.stage)
    unit = work.units.get(name.number) if work else None
    if not work or not unit or unit.state != "queued":
        return None
    unit.state, unit.since, unit.due = "running", change.now, change.now + LEASE_SECONDS
    unit.token, unit.worker = token, worker
    unit.attempts += 1
    if record.started_at is None:
        record.started_at = change.now
    _add_unit_event(change, work, name.number, "unit_started", "started")
    queueing.fill(change)
    return unit.attempts


def renew(change: Change, name: UnitName, token: str, done_bytes: int) -> bool:
    """Extends the unit's lease, or returns False if the worker must stop it and hand it back."""
    record = change.record
    work = _leased_work(record, name, token)
    if work is None or _waits_for_running_units(record):
        return False
    unit = work.units[name.number]
    unit.due = change.now + LEASE_SECONDS
    unit.done_bytes = done_bytes
    return True


def commit(change: Change, name: UnitName, token: str, result: UnitResult) -> bool:
    record = change.record
    work = _leased_work(record, name, token)
    if work is None:
        return False
    change.results[name] = result
    unit, size = work.units[name.number], work.stage.unit_bytes[name.number]
    record.committed_bytes += size
    if result.get("reused"):
        _add_unit_event(
            change, work, name.number, "unit_reused", "was taken over from the job that failed"
        )
    else:
        _add_unit_event(
            change,
            work,
            name.number,
            "unit_finished",
            f"finished in {change.now - unit.since:.1f} s",
        )
        change.counts[f"bytes/{name.stage}"] += size
        change.counts[f"unit_seconds/{name.stage}"] += change.now - unit.since
    if name.stage == StageName.PLAN:
        record.later_stages = list(Schedule.model_validate(result).stages)
        record.total_bytes = sum(sum(stage.unit_bytes) for stage in record.later_stages)
        early = (stage for stage in record.later_stages if stage.early_lanes)
        record.early_work = next((EarlyWork(stage=s, backlog=s.order()) for s in early), None)
    elif name.stage == StageName.PUBLISH:
        record.outcome = Outcome.model_validate(result)
    elif name.stage == StageName.ABANDON and result:
        _succeed_after_all(change, Outcome.model_validate(result))
    outages.reset_waiting_times(change)
    _remove(change, work, name.number)
    return True


def fail(change: Change, name: UnitName, token: str, error: Failure, retry: Retry) -> None:
    if work := _leased_work(change.record, name, token):
        _end_attempt(change, work, name.number, error, retry)


def hand_back(change: Change, name: UnitName, token: str) -> None:
    """Takes back a unit that was stopped through no fault of its own. The attempt is free."""
    work = _leased_work(change.record, name, token)
    if work is None:
        return
    if _waits_for_running_units(change.record):
        _add_unit_event(change, work, name.number, "unit_stopped", "was stopped")
        _remove(change, work, name.number)
    else:
        _add_unit_event(
            change, work, name.number, "unit_stopped", "was handed back for another worker"
        )
        work.units[name.number].attempts -= 1
        queueing.enqueue(change, work, name.number, urgent=True)


def cancel(change: Change, lost_writes_at: float = 0) -> None:
    record = change.record
    if record.finished_at is not None and record.status != "cancelled":
        raise JobStateError(ErrorCode.JOB_ENDED, f"the job has already ended as {record.status}")
    if record.abort:
        return
    if record.stage.name == StageName.PUBLISH:
        raise JobStateError(ErrorCode.JOB_PUBLISHING, "the job is being published; it is too late")
    change.add_event("cancel_requested", "cancelling")
    if record.started_at is None and lost_writes_at > record.created_at:
        record.started_at = change.now  # It may have started, and then holds its destination.
    _abort(change, "cancelled", None)


def reap(change: Change, expire_leases: bool, empty_queues: Collection[str]) -> None:
    record = change.record
    for work, number, unit in record.open_units():
        if unit.due > change.now:
            continue
        # Ending one attempt may abort the job, which drops other units or leaves the stage.
        if not any(unit is other for *_, other in record.open_units()):
            continue
        if unit.state == "running":
            if expire_leases:
                error = Failure(code=ErrorCode.WORKER_LOST, message="its worker stopped answering")
                _end_attempt(change, work, number, error, "now")
        elif unit.state == "resting" or unit.queue in empty_queues:
            queueing.enqueue(change, work, number, urgent=True)
        elif (
            expire_leases
            and unit.queue == GPU_QUEUE
            and queueing.queue_for(change, work) != GPU_QUEUE
        ):
            queueing.enqueue(change, work, number, urgent=True)  # The last GPU worker has gone.
        else:
            queueing.remind(change, work, number)


def recover(change: Change) -> None:
    """Queues the job's units again, when every worker and message is known to be gone."""
    for *_, unit in change.record.open_units():
        if unit.state != "resting":
            unit.due = change.now
    reap(change, expire_leases=True, empty_queues=QUEUES)


def resume_lost_job(change: Change, reruns: bool, was_cancelled: bool, has_published: bool) -> None:
    """Takes up a job of which only the submission is known: it starts again, or is abandoned."""
    record = change.record
    record.started_at = change.now
    change.add_event(
        "unit_stopped", "its progress was lost with the ledger", code=ErrorCode.LEDGER_LOST
    )
    if was_cancelled:
        cancel(change)
    elif has_published or not reruns:
        message = "the ledger was lost while the job ran; retry the job"
        _abort(change, "failed", Failure(code=ErrorCode.LEDGER_LOST, message=message))
    # A unit from before the loss may still be writing, until its lease ends.
    cause = "the ledger lost the job, and its earlier work must stop first"
    seconds = 0 if has_published else LEASE_SECONDS
    queueing.rest(change, record, 0, change.now + seconds, cause)
    change.messages.clear()


def adopt_ending(change: Change, archived: Change) -> None:
    """Replaces an unfinished job with its archived end, which the ledger had lost."""
    if change.record.finished_at is None:
        change.record, change.events = archived.record, archived.events
        change.is_restored = True


def lease_follow_up(change: Change, follow_up: FollowUp, seconds: float) -> None:
    follow_up.due = change.now + seconds
    follow_up.attempts += 1


def postpone_follow_up(change: Change, follow_up: FollowUp, seconds: float) -> None:
    follow_up.due = change.now + seconds


def fail_follow_up(change: Change, name: Literal["archive", "recheck"]) -> None:
    """Schedules the next attempt. The longer ago the job ended, the longer the wait."""
    record = change.record
    follow_up = record.recheck if name == "recheck" else record.follow_ups.get(name)
    if follow_up:
        age = change.now - (record.finished_at or change.now)
        postpone_follow_up(change, follow_up, min(max(age / 20, 1), 3600))


def finish_archiving(change: Change, archived_event_count: int) -> None:
    """Drops the follow-up, unless the job has had an event that the archive lacks."""
    if change.record.event_count == archived_event_count:
        change.record.follow_ups.pop("archive", None)


def finish_webhook_call(
    change: Change, delivered: bool, description: str, pause_after: Callable[[int], int | None]
) -> None:
    """Logs a call. `pause_after` gives the wait that follows so many attempts, or None to stop."""
    follow_ups = change.record.follow_ups
    follow_up = follow_ups.pop("webhook", None)
    if follow_up is None:
        return
    attempts = follow_up.attempts
    if delivered:
        change.add_event("webhook_delivered", description, attempt=attempts)
    elif pause := pause_after(attempts):
        change.add_event(
            "webhook_failed", f"{description}; trying again in {pause} s", attempt=attempts
        )
        follow_ups["webhook"] = FollowUp(due=change.now + pause, attempts=attempts)
    else:
        change.add_event("webhook_failed", f"{description}; giving up", attempt=attempts)
    change.counts["webhooks/delivered" if delivered else "webhooks/failed"] += 1
    follow_ups["archive"] = FollowUp(due=change.now)


def finish_recheck(change: Change, outcome: Outcome | None) -> None:
    """Makes a job succeed that ended otherwise while its published result could not be read."""
    change.record.recheck = None
    if outcome and change.record.outcome is None:
        _succeed_after_all(change, outcome)
        end_job(change)


def _succeed_after_all(change: Change, outcome: Outcome) -> None:
    record = change.record
    record.outcome, record.abort = outcome, None
    record.stage = Stage(name=StageName.PUBLISH, unit_bytes=[0])
    record.committed_bytes = record.total_bytes


def _leased_work(record: JobRecord, name: UnitName, token: str) -> Work | None:
    """Returns the work that holds the unit, if the token is that of the unit's latest claim."""
    work = record.work_of(name.stage)
    unit = work.units.get(name.number) if work else None
    return work if unit and unit.token == token else None


def _waits_for_running_units(record: JobRecord) -> bool:
    """Tells whether `abandon` waits for running units, which could write after it has cleared."""
    return record.abort is not None and record.stage.name != StageName.ABANDON


def _add_unit_event(
    change: Change, work: Work, number: int, kind: EventType, what: str, code: str | None = None
) -> None:
    stage, unit = work.stage, work.units[number]
    count, place = len(stage.unit_bytes), stage.order().index(number)
    subject = f"{stage.name} {place + 1} of {count}" if count > 1 else stage.name
    change.add_event(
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
    early = record.early_work
    if early and early.stage.name == stage.name:
        record.units, record.backlog, record.early_work = early.units, early.backlog, None
    else:
        record.backlog = stage.order()
    queueing.fill(change)


def _end_attempt(change: Change, work: Work, number: int, error: Failure, retry: Retry) -> None:
    record = change.record
    _add_unit_event(change, work, number, "unit_failed", f"failed: {error.message}", error.code)
    change.counts[f"failures/{error.code}"] += 1
    if retry != "never" and not _waits_for_running_units(record):
        reason = _try_again(change, work, number, error, retry)
        if reason is None:
            return
        message = f"{work.stage.name} {reason}, last because: {error.message}"
        error = Failure(code=error.code, message=message)
    if record.stage.name == StageName.ABANDON and _may_have_published(record.abort):
        record.recheck = FollowUp(due=change.now)
    if record.abort:
        _remove(change, work, number)  # The first cause stands, even if `abandon` fails too.
    else:
        del work.units[number]
        _abort(change, "failed", error)


def _try_again(change: Change, work: Work, number: int, error: Failure, retry: Retry) -> str | None:
    """Schedules the unit's next attempt, or returns why it gets none."""
    record = change.record
    if isinstance(retry, OutageWait):
        # Such a job cannot end truthfully before its destination can be read.
        if _may_have_published(record.abort):
            retry = retry._replace(outage_seconds=math.inf)
        return outages.wait_out(change, work, number, error.message, retry)
    unit = work.units[number]
    failures = unit.attempts - unit.passing_faults
    is_closing = work.stage.name in (StageName.PUBLISH, StageName.ABANDON)
    if failures >= (MAX_CLOSING_ATTEMPTS if is_closing else MAX_ATTEMPTS):
        return f"failed {failures} times"
    queueing.enqueue(change, work, number, urgent=True)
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
    record.backlog, record.pause, record.early_work = [], None, None
    _advance(change)


def _remove(change: Change, work: Work, number: int) -> None:
    del work.units[number]
    if work.stage.lanes:
        queueing.fill(change)  # The next unit of its lane can start.
    _advance(change)


def _advance(change: Change) -> None:
    record = change.record
    if record.units:
        return
    if not record.abort:
        _time_stage(change)
    # A job that never started has nothing to clear, and must not need a worker to be cancelled.
    if record.outcome or record.stage.name == StageName.ABANDON or record.started_at is None:
        end_job(change)
    elif record.abort:
        _enter(change, Stage(name=StageName.ABANDON, unit_bytes=[0]))
    else:
        _enter(change, record.later_stages.pop(0))


def _time_stage(change: Change) -> None:
    name, seconds = change.record.stage.name, change.now - change.record.stage_entered_at
    bound = next(bound for bound in STAGE_SECONDS_BOUNDS if seconds <= bound)
    change.counts[f"stage_seconds/{name}"] += seconds
    change.counts[f"stages/{name}/{bound}"] += 1


def end_job(change: Change) -> None:
    record = change.record
    record.finished_at = change.now
    record.later_stages = []
    record.follow_ups["archive"] = FollowUp(due=change.now + queueing.REMINDER_SECONDS)
    if record.context.request.webhook:
        record.follow_ups["webhook"] = FollowUp(due=change.now)
    job = record.to_job()
    cause = f": {job.error.message}" if job.error else ""
    change.add_event("ended", f"{job.status}{cause}", code=job.error.code if job.error else None)
    change.counts[f"jobs/{job.status}/{job.verdict or 'none'}"] += 1
    if job.output:
        change.counts["published_bytes"] += sum(file.size for file in job.output.files)
