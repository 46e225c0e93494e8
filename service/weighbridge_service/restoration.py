"""Saves what the API accepts to the result store, and restores what the ledger loses from there."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import TransientError
from weighbridge.contract.job import Job
from weighbridge.stages.protocol import ENDED_NAME, JobContext
from weighbridge_service.background import skipping_on_error
from weighbridge_workers import archive
from weighbridge_workers.archive import Archive
from weighbridge_workers.ledger import Ledger
from weighbridge_workers.records import Idempotency, JobRecord

_RESTORED = "restored"
"""This count is set once the ledger has every stored job, and is lost when the whole ledger is."""


class Restorer:
    def __init__(self, ledger: Ledger, stored_jobs: Archive) -> None:
        self._ledger = ledger
        self._store = ledger.store
        self._archive = stored_jobs
        self._unsaved: dict[tuple[str, str], Callable[[], None]] = {}
        self._known_loss: float | None = None
        with suppress(TransientError):  # Only a running API can make room in a full ledger.
            self._known_loss = self._store.last_loss()
        self._has_compared = False

    def submit(self, context: JobContext, key: Idempotency | None, limit: float) -> Job:
        """Returns the new job, or the one that `key` made, even if the ledger has lost that one."""
        # The record is used as it was found, as the ledger may lose it again at any moment.
        if key and (known := self._find_by_key(key, context.id)):
            job, accepted = self._ledger.job_for_key(key, known), known.context
        else:
            job = self._ledger.submit(context, key, limit)
            accepted = context if job.id == context.id else self._ledger.context(job.id)
        # A repeated call saves it too, as the first may have broken off before it could.
        if job.finished_at is None:
            write = partial(
                self._archive.save_submission, accepted, key, job.created_at.timestamp()
            )
            self._save(job.id, archive.SUBMITTED_NAME, write)
        return job

    def cancel(self, job_id: str) -> Job:
        write = partial(archive.save_cancel, self._ledger.context(job_id))
        job = self._ledger.cancel(job_id)
        self._save(job_id, archive.CANCELLED_NAME, write)
        return job

    def restore(self, job_id: str) -> JobRecord | None:
        """Puts back a job that the ledger lacks, and returns it, if the result store knows it."""
        if write := self._unsaved.get((job_id, archive.SUBMITTED_NAME)):
            write()
        # An empty ledger may also be a new one, which must not run another ledger's jobs.
        may_rerun = _RESTORED in self._store.counts()
        change = self._archive.load(job_id, self._store.now(), may_rerun)
        if change is None:
            return None
        self._ledger.restore(change)
        return change.record

    def catch_up(self) -> None:
        """Saves what had to wait. At start and after a loss, it compares ledger and store."""
        loss = self._store.last_loss()
        for (job_id, name), write in list(self._unsaved.items()):
            if self._ledger.try_archive(job_id, write):
                self._unsaved.pop((job_id, name), None)
            elif self._ledger.archive_is_down:
                return
        is_whole = _RESTORED in self._store.counts()
        if self._has_compared and is_whole and loss == self._known_loss:
            return
        self._restore_all()
        if self._store.last_loss() == loss:  # Or else more was lost meanwhile.
            self._store.add_counts({_RESTORED: 1})
            self._has_compared, self._known_loss = True, loss

    def _restore_all(self) -> None:
        for job_id in self._store.unfinished():
            with skipping_on_error(job_id):
                self._compare_unfinished(self._store.get(job_id))
        for job_id in self._store.missing(self._archive.job_ids()):
            with skipping_on_error(job_id):
                self.restore(job_id)
        self._store.recount()

    def _compare_unfinished(self, record: JobRecord) -> None:
        context = record.context
        names = archive.stored_names(context)
        if ENDED_NAME in names:
            self._ledger.restore_ending(context)
        elif archive.CANCELLED_NAME in names:
            self._ledger.cancel(context.id)
        elif archive.SUBMITTED_NAME not in names:  # The process that accepted it has died.
            self._archive.save_submission(context, record.idempotency, record.created_at)

    def _find_by_key(self, key: Idempotency, new_id: str) -> JobRecord | None:
        found = self._store.tagged(key.tag, None, 1)

        def look_up() -> None:
            if (job_id := self._archive.job_id_of(key)) and (record := self.restore(job_id)):
                found.append(record)

        if not found and not self._ledger.archive_is_down:
            self._ledger.try_archive(new_id, look_up)
        if found:
            return found[0]
        if self._ledger.archive_is_down and self._store.last_loss() != self._known_loss:
            raise TransientError(
                ErrorCode.LEDGER_UNAVAILABLE,
                "the ledger has lost writes, and the store that knows whether this Idempotency-Key "
                "has made a job does not answer; try again later",
            )
        return None

    def _save(self, job_id: str, name: str, write: Callable[[], None]) -> None:
        if self._ledger.archive_is_down or not self._ledger.try_archive(job_id, write):
            self._unsaved[job_id, name] = write
