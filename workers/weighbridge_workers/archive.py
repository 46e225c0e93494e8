"""Each job's request and final record, kept in the result store in case the ledger is lost."""

import re
from collections.abc import Sequence

from pydantic import BaseModel

from weighbridge.job import Event, Failure
from weighbridge.storage.locations import join, open_folder
from weighbridge_workers import transitions
from weighbridge_workers.records import Abort, Change, JobRecord

SUBMITTED_NAME = "submitted.json"
ENDED_NAME = "ended.json"

_JOB_ID = re.compile("[0-9a-f]{21}")
_LOST = Failure(code="ledger_lost", message="the ledger was lost while the job ran; retry the job")


class _Entry(BaseModel):
    record: JobRecord
    events: list[Event]


def keep(record: JobRecord, events: Sequence[Event]) -> None:
    name = SUBMITTED_NAME if record.finished_at is None else ENDED_NAME
    entry = _Entry(record=record, events=list(events))
    open_folder(record.context.workspace).put(name, entry.model_dump_json().encode())


class Archive:
    def __init__(self, workspaces: str) -> None:
        self._workspaces = workspaces

    def job_ids(self) -> list[str]:
        """The newest first."""
        names = open_folder(self._workspaces).list().folders
        return [name for name in reversed(names) if _JOB_ID.fullmatch(name)]

    def recall(self, job_id: str, now: float) -> Change | None:
        """The job as it ended. One that had not ended has failed."""
        if not _JOB_ID.fullmatch(job_id):
            return None
        folder = open_folder(join(self._workspaces, job_id))
        file = folder.file(ENDED_NAME) or folder.file(SUBMITTED_NAME)
        if file is None:
            return None
        entry = _Entry.model_validate_json(file.read_all())
        record = entry.record
        record.event_count = len(entry.events)
        change = Change(record, now, events=entry.events)
        if record.finished_at is None:
            record.units = {}
            record.abort = Abort(status="failed", error=_LOST, stage=record.stage.name)
            transitions.end(change)
        del record.chores["archive"]
        return change
