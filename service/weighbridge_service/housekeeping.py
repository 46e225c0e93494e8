"""What follows a job's end: its webhook, its archived record and its expiry.

Every API process does this. They need no leader: a chore is leased, and the rest can be repeated.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from pydantic import ValidationError

from weighbridge.errors import TransientError, WeighbridgeError
from weighbridge.stages.destination import Destination
from weighbridge.storage.locations import open_folder
from weighbridge_service import webhooks
from weighbridge_service.settings import Settings
from weighbridge_workers.archive import Archive
from weighbridge_workers.ledger import Ledger
from weighbridge_workers.records import (
    EVERY_JOB_TAG,
    Change,
    Chore,
    ChoreName,
    JobRecord,
    first_id_at,
)
from weighbridge_workers.stores.protocol import UnknownJobError

_CHORE_LEASE_SECONDS = 3 * webhooks.TIMEOUT_SECONDS
_CHORE_THREADS = 4
_RESTORED = "restored"

_log = logging.getLogger(__name__)


class Housekeeper:
    def __init__(self, ledger: Ledger, archive: Archive, settings: Settings) -> None:
        self._ledger = ledger
        self._store = ledger.store
        self._archive = archive
        self._settings = settings
        self._stopping = threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        expiry_seconds = min(600, max(1, self._settings.retention_seconds / 10))
        rounds = [(self.do_chores, 1.0)] * _CHORE_THREADS
        for work, pause in [*rounds, (self.restore_all, 2.0), (self.expire, expiry_seconds)]:
            threading.Thread(target=self._repeat, args=[work, pause], daemon=True).start()
        try:
            yield
        finally:
            self._stopping.set()

    def _repeat(self, work: Callable[[], None], pause_seconds: float) -> None:
        while not self._stopping.wait(pause_seconds):
            try:
                work()
            except WeighbridgeError as error:
                _log.warning("housekeeping must wait: %s", error)
            except Exception:
                _log.exception("housekeeping failed")

    def do_chores(self) -> None:
        for job_id in self._store.overdue(100, ended=True):
            with _sparing_others(job_id):
                if record := self._store.update(job_id, partial(_take, "webhook")):
                    self._call_webhook(record)
                if record := self._store.update(job_id, partial(_take, "archive")):
                    self._ledger.archive_ended(record)

    def _call_webhook(self, record: JobRecord) -> None:
        job = record.to_job()
        if job.request.webhook:
            attempt = webhooks.send(job, job.request.webhook.url, self._settings)
            self._store.update(job.id, partial(_note_attempt, attempt))
            _log.info("webhook: %s", attempt.account, extra={"job_id": job.id})

    def restore(self, job_id: str) -> bool:
        """Puts a job that the ledger has lost back, if the result store knows it."""
        change = self._archive.recall(job_id, self._store.now())
        if change:
            self._store.insert(change)
        return change is not None

    def restore_all(self) -> None:
        """The mark that this was done is lost whenever the ledger is."""
        if _RESTORED in self._store.counts():
            return
        for job_id in self._archive.job_ids():
            with _sparing_others(job_id):
                try:
                    self._store.get(job_id)
                except UnknownJobError:
                    self.restore(job_id)
        self._store.add_counts({_RESTORED: 1})

    def expire(self) -> None:
        cutoff = self._store.now() - self._settings.retention_seconds
        before = first_id_at(cutoff)
        while records := self._store.tagged(EVERY_JOB_TAG, before, 100):
            for record in records:
                if record.finished_at and record.finished_at < cutoff and not record.chores:
                    with _sparing_others(record.context.id):
                        self._remove(record)
            before = records[-1].context.id

    def _remove(self, record: JobRecord) -> None:
        if record.status in ("rejected", "failed"):
            Destination(record.context).expire()
        # A retry's receipts are in the first job's workspace, which may have expired before them.
        for folder in filter(None, [record.context.receipts, record.context.workspace]):
            open_folder(folder).remove_all()
        self._store.delete(record)  # Last, so that an expiry which breaks off is taken up again.
        _log.info("expired", extra={"job_id": record.context.id})


@contextmanager
def _sparing_others(job_id: str) -> Iterator[None]:
    """An outage ends the round. One job's own trouble does not."""
    try:
        yield
    except TransientError:
        raise
    except (WeighbridgeError, ValidationError) as error:
        _log.warning("housekeeping passed it over: %s", error, extra={"job_id": job_id})


def _take(name: ChoreName, change: Change) -> JobRecord | None:
    chore = change.record.chores.get(name)
    if chore is None or chore.due > change.now:
        return None
    chore.due, chore.attempts = change.now + _CHORE_LEASE_SECONDS, chore.attempts + 1
    return change.record


def _note_attempt(attempt: webhooks.Attempt, change: Change) -> None:
    chores = change.record.chores
    chore = chores.pop("webhook", None)
    if chore is None:
        return
    pauses = webhooks.PAUSES_SECONDS[chore.attempts - 1 :] if attempt.may_retry else ()
    if attempt.delivered:
        change.note("webhook_delivered", attempt.account, attempt=chore.attempts)
    else:
        sequel = f"trying again in {pauses[0]} s" if pauses else "giving up"
        change.note("webhook_failed", f"{attempt.account}; {sequel}", attempt=chore.attempts)
        if pauses:
            chores["webhook"] = Chore(due=change.now + pauses[0], attempts=chore.attempts)
    change.counts[f"webhooks/{'delivered' if attempt.delivered else 'failed'}"] += 1
    chores["archive"] = Chore(due=change.now)
