"""Queues a job's units for a worker, or makes them rest until a later time."""

from weighbridge.contract.job import StageName
from weighbridge_workers.records import (
    CPU_QUEUE,
    GPU_QUEUE,
    Change,
    QueueMessage,
    Unit,
    UnitName,
    Work,
    ready_units,
)

REMINDER_SECONDS = 5.0
LONGEST_REMINDER_SECONDS = 300.0
WAITING_UNITS_PER_JOB = 2
"""A job has this many units waiting. Each claim adds the next one, so jobs take turns."""


def queue_for(change: Change, work: Work) -> str:
    stage = work.stage
    if GPU_QUEUE in change.served_queues:
        on_gpu = stage.needs_gpu or stage.prefers_gpu
    else:
        on_gpu = stage.needs_gpu and change.workers_can_join
    return GPU_QUEUE if on_gpu else CPU_QUEUE


def fill(change: Change) -> None:
    for work in change.record.works:
        # Resting units count, or an outage would draw the whole backlog into failing attempts.
        waiting = sum(unit.state != "running" for unit in work.units.values())
        for number in ready_units(work)[: max(0, WAITING_UNITS_PER_JOB - waiting)]:
            work.backlog.remove(number)
            enqueue(change, work, number, urgent=work.stage.name == StageName.ABANDON)


def enqueue(change: Change, work: Work, number: int, urgent: bool) -> None:
    record = change.record
    if record.pause and record.pause.until > change.now:
        rest(change, work, number, record.pause.until, record.pause.cause)
        return
    record.pause = None
    unit = _reset(change, work, number, due=change.now + REMINDER_SECONDS)
    name = UnitName(record.context.id, work.stage.name, number)
    change.messages.append(QueueMessage(name, unit.queue, urgent))


def rest(change: Change, work: Work, number: int, until: float, cause: str) -> None:
    unit = _reset(change, work, number, due=until)
    unit.state, unit.cause = "resting", cause


def remind(change: Change, work: Work, number: int) -> None:
    """Looks at a queued unit again later. More messages for it would multiply the backlog."""
    record = change.record
    unit = work.units[number]
    waited = change.now - unit.since
    may_fall_back = unit.queue == GPU_QUEUE and not work.stage.needs_gpu
    pause = 0 if may_fall_back else min(waited, LONGEST_REMINDER_SECONDS)
    unit.due = change.now + max(pause, REMINDER_SECONDS)
    if pause == LONGEST_REMINDER_SECONDS:  # A queue that never empties must not hide a loss.
        name = UnitName(record.context.id, work.stage.name, number)
        change.messages.append(QueueMessage(name, unit.queue, urgent=False))


def _reset(change: Change, work: Work, number: int, due: float) -> Unit:
    """Returns a queued unit that keeps only the history of its attempts."""
    earlier = work.units.get(number) or Unit(due=due)
    unit = work.units[number] = Unit(
        queue=queue_for(change, work),
        since=change.now,
        due=due,
        attempts=earlier.attempts,
        passing_faults=earlier.passing_faults,
        outage_seconds=earlier.outage_seconds,
    )
    return unit
