"""Does what follows a job's end: calls its webhook, archives its record, rechecks a doubtful end.

Every API process does this. A follow-up is leased, and runs on a thread of its own.
"""

import logging
import random
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from weighbridge.contract.errors import WeighbridgeError
from weighbridge.stages.destination import Destination
from weighbridge.stages.published import published_outcome
from weighbridge_service import webhooks
from weighbridge_service.background import run_logged, skipping_on_error
from weighbridge_service.settings import ServiceSettings
from weighbridge_workers import transitions
from weighbridge_workers.ledger import Ledger
from weighbridge_workers.records import Change, JobRecord
from weighbridge_workers.stores.protocol import UnknownJobError

MAX_AT_ONCE = 256
MAX_PER_HOST = 128
MAX_PER_RECEIVER = 32
"""A receiver is a webhook's URL without its query, or else the kind of follow-up."""

_LEASE_SECONDS = 3 * webhooks.TIMEOUT_SECONDS
_JOBS_PER_ROUND = 500

_log = logging.getLogger(__name__)


class _Task(NamedTuple):
    work: Callable[[JobRecord], None]
    host: str
    receiver: str


class FollowUpRunner:
    def __init__(self, ledger: Ledger, settings: ServiceSettings) -> None:
        self._ledger = ledger
        self._store = ledger.store
        self._settings = settings
        self._running: list[tuple[_Task, threading.Thread]] = []

    def start_due(self) -> None:
        for job_id in self._store.overdue(_JOBS_PER_ROUND, ended=True):
            self._running = [(task, thread) for task, thread in self._running if thread.is_alive()]
            if len(self._running) >= MAX_AT_ONCE:
                return
            with skipping_on_error(job_id):
                self._start(job_id)

    def _start(self, job_id: str) -> None:
        try:
            record, tasks = self._store.update(job_id, self._lease)
        except UnknownJobError:
            self._store.note_lost_job(job_id)
            raise
        for task in tasks:
            work = partial(task.work, record)
            thread = threading.Thread(target=run_logged, args=[work], daemon=True)
            thread.start()
            self._running.append((task, thread))

    def _lease(self, change: Change) -> tuple[JobRecord, list[_Task]]:
        record = change.record
        host, receiver = webhooks.receiver_of(record.context.request.webhook)
        tasks = []
        for follow_up, task in [
            (record.follow_ups.get("webhook"), _Task(self._call_webhook, host, receiver)),
            (record.follow_ups.get("archive"), _Task(self._archive, "archive", "archive")),
            (record.recheck, _Task(self._recheck, "recheck", "recheck")),
        ]:
            if follow_up is None or follow_up.due > change.now:
                continue
            if self._has_room_for(task):
                transitions.lease_follow_up(change, follow_up, _LEASE_SECONDS)
                tasks.append(task)
            else:  # It must not stay at the head of the list, where it would hide the others.
                seconds = random.uniform(1, webhooks.TIMEOUT_SECONDS)
                transitions.postpone_follow_up(change, follow_up, seconds)
        return record, tasks

    def _has_room_for(self, task: _Task) -> bool:
        on_host = [other for other, _ in self._running if other.host == task.host]
        on_receiver = sum(other.receiver == task.receiver for other in on_host)
        return len(on_host) < MAX_PER_HOST and on_receiver < MAX_PER_RECEIVER

    def _call_webhook(self, record: JobRecord) -> None:
        job = record.to_job()
        if job.request.webhook:
            attempt = webhooks.send(job, job.request.webhook.url, self._settings)
            finish = partial(
                transitions.finish_webhook_call,
                delivered=attempt.delivered,
                description=attempt.description,
                pause_after=partial(webhooks.pause_after, attempt),
            )
            self._store.update(job.id, finish)
            _log.info("webhook: %s", attempt.description, extra={"job_id": job.id})

    def _archive(self, record: JobRecord) -> None:
        # A destination that could not be reached is free only once this record is stored.
        if not self._ledger.archive_ended(record):
            self._store.update(
                record.context.id, partial(transitions.fail_follow_up, name="archive")
            )

    def _recheck(self, record: JobRecord) -> None:
        job = record.context
        try:
            outcome = published_outcome(job)
        except WeighbridgeError as error:
            _log.warning("it may have published: %s", error, extra={"job_id": job.id})
            self._store.update(job.id, partial(transitions.fail_follow_up, name="recheck"))
            return
        self._ledger.apply(job.id, partial(transitions.finish_recheck, outcome=outcome))
        if outcome:
            Destination(job).release()
