"""Decides how long a unit rests after a passing fault, and when its job stops waiting."""

from typing import NamedTuple

from weighbridge_workers import queueing
from weighbridge_workers.records import Change, Pause, Work

FIRST_REST_SECONDS = 2.0
LONGEST_REST_SECONDS = 30.0

_MAX_CAUSE_CHARACTERS = 500


class OutageWait(NamedTuple):
    outage_seconds: float
    asked_seconds: float | None = None
    """The server asked all its callers to wait this long."""


def wait_out(change: Change, work: Work, number: int, cause: str, wait: OutageWait) -> str | None:
    """Rests the unit whose attempt has just failed, or returns why the job waits no longer."""
    unit = work.units[number]
    limit, asked = wait
    if not unit.done_bytes:  # An attempt that made progress was not spent in the outage.
        unit.outage_seconds += change.now - unit.since
    allowed = f"(WEIGHBRIDGE_OUTAGE_SECONDS allows {limit:g} s)"
    if unit.outage_seconds >= limit:
        return f"kept failing for {unit.outage_seconds:.0f} s {allowed}"
    if asked and asked > limit:
        return f"was asked to wait {asked:.0f} s {allowed}"
    backoff = min(FIRST_REST_SECONDS * 2 ** min(unit.passing_faults, 10), LONGEST_REST_SECONDS)
    seconds = max(min(backoff, limit - unit.outage_seconds), asked or 0)
    unit.passing_faults += 1
    unit.outage_seconds += seconds
    cause = cause[:_MAX_CAUSE_CHARACTERS]
    queueing.rest(change, work, number, change.now + seconds, cause)
    if asked:
        _pause_job(change, Pause(until=change.now + asked, cause=cause))
    return None


def reset_waiting_times(change: Change) -> None:
    """Starts the other units' waiting afresh, since one unit has got through."""
    for *_, unit in change.record.open_units():
        unit.outage_seconds = 0


def _pause_job(change: Change, pause: Pause) -> None:
    record = change.record
    if record.pause and record.pause.until >= pause.until:
        return
    record.pause = pause
    for work, number, unit in record.open_units():
        if unit.state == "queued" or (unit.state == "resting" and unit.due < pause.until):
            queueing.rest(change, work, number, pause.until, pause.cause)
