"""Keeps what callers were told of a job in the result store, in case the ledger loses it.

jobs/ID/submitted.json  the job as it was accepted
jobs/ID/cancelled       present once a cancel was accepted
jobs/ID/ended.json      its final record and its events
jobs/keys/HASH          the id of the job that an idempotency key made
"""

import re
from collections.abc import Sequence

from pydantic import BaseModel

from weighbridge.contract.errors import WeighbridgeError
from weighbridge.contract.job import Event
from weighbridge.stages.protocol import ENDED_NAME, JobContext
from weighbridge.stages.published import published_outcome
from weighbridge.storage.locations import join, open_folder
from weighbridge_workers import transitions
from weighbridge_workers.records import Change, Idempotency, JobRecord

SUBMITTED_NAME = "submitted.json"
CANCELLED_NAME = "cancelled"

_JOB_ID = re.compile("[0-9a-f]{21}")
_RERUN_SECONDS = 3600
"""A lost job that is older than this fails, as its owner may long have made other plans."""


class _Entry(BaseModel):
    record: JobRecord
    events: list[Event]


def save_ending(record: JobRecord, events: Sequence[Event]) -> None:
    _save(ENDED_NAME, record, events)


def load_ending(workspace: str, now: float) -> Change | None:
    """Returns the job as it ended, or None if the store knows of no end."""
    change = _load(workspace, ENDED_NAME, now)
    if change:
        change.record.follow_ups.pop("archive", None)
    return change


def save_cancel(context: JobContext) -> None:
    open_folder(context.workspace).put(CANCELLED_NAME, b"")


def stored_names(context: JobContext) -> set[str]:
    return {entry.name for entry in open_folder(context.workspace).list().files}


class Archive:
    def __init__(self, workspaces: str) -> None:
        self._workspaces = workspaces
        self._folder = open_folder(workspaces)

    def job_ids(self) -> list[str]:
        """Returns the ids of all stored jobs, the newest first."""
        names = self._folder.list().folders
        return [name for name in reversed(names) if _JOB_ID.fullmatch(name)]

    def save_submission(self, context: JobContext, key: Idempotency | None, at: float) -> None:
        change = transitions.submit(context, at, key)
        _save(SUBMITTED_NAME, change.record, change.events)
        if key:
            self._folder.put(_key_name(key), context.id.encode())

    def job_id_of(self, key: Idempotency) -> str | None:
        file = self._folder.file(_key_name(key))
        return file.read_all().decode(errors="replace") if file else None

    def forget_key(self, key: Idempotency) -> None:
        self._folder.delete(_key_name(key))

    def load(self, job_id: str, now: float, may_rerun: bool) -> Change | None:
        """Returns the job as it ended. One that had not ended starts again, or else fails."""
        if not _JOB_ID.fullmatch(job_id):
            return None
        workspace = join(self._workspaces, job_id)
        if ending := load_ending(workspace, now):
            return ending
        if change := _load(workspace, SUBMITTED_NAME, now):
            context, age = change.record.context, now - change.record.created_at
            transitions.resume_lost_job(
                change,
                reruns=may_rerun and age < _RERUN_SECONDS,
                was_cancelled=CANCELLED_NAME in stored_names(context),
                has_published=_has_published(context),
            )
        return change


def _has_published(context: JobContext) -> bool:
    try:
        return published_outcome(context) is not None
    except WeighbridgeError:
        return False  # `abandon` looks again.


def _key_name(key: Idempotency) -> str:
    return f"keys/{key.key}"


def _save(name: str, record: JobRecord, events: Sequence[Event]) -> None:
    entry = _Entry(record=record, events=list(events))
    open_folder(record.context.workspace).put(name, entry.model_dump_json().encode())


def _load(workspace: str, name: str, now: float) -> Change | None:
    file = open_folder(workspace).file(name)
    if file is None:
        return None
    entry = _Entry.model_validate_json(file.read_all())
    entry.record.event_count = len(entry.events)
    return Change(entry.record, now, events=entry.events, is_restored=True)
