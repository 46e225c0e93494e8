"""The one owner of every job's state. Queues only carry word that a unit may be claimed."""

import logging
import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from pydantic import ValidationError

from weighbridge.errors import TransientError
from weighbridge.job import Failure, Job, Status
from weighbridge.stages.protocol import JobContext, Results, UnitResult
from weighbridge_workers import transitions
from weighbridge_workers.records import (
    EVERY_JOB_TAG,
    Change,
    Message,
    UnitName,
    label_tag,
    status_tag,
)
from weighbridge_workers.stores.protocol import Store, T, UnknownJobError

_log = logging.getLogger(__name__)


class Queues(Protocol):
    """Both methods may raise `TransientError`."""

    def send(self, messages: Sequence[Message]) -> None: ...

    def empty_queues(self) -> Collection[str]: ...


@dataclass(frozen=True)
class Claim:
    """The right to run a unit. Only the latest claim's token can renew or commit it."""

    unit: UnitName
    token: str
    attempt: int
    context: JobContext


class Ledger:
    def __init__(self, store: Store, queues: Queues) -> None:
        self._store = store
        self._queues = queues

    def submit(self, context: JobContext) -> Job:
        change = transitions.submit(context, self._store.now())
        self._store.insert(change.record)
        self._send(change.messages)
        return change.record.to_job()

    def job(self, job_id: str) -> Job:
        return self._store.get(job_id).to_job()

    def context(self, job_id: str) -> JobContext:
        return self._store.get(job_id).context

    def jobs(
        self,
        limit: int,
        status: Status | None = None,
        labels: Sequence[str] = (),
        before: str | None = None,
    ) -> list[Job]:
        """The newest jobs that have the status and every `name=value` label."""
        tags = [label_tag(label) for label in labels]
        if status:
            # The first tag's listing is scanned: few jobs are unfinished, but most have ended.
            tags.insert(0 if status in ("queued", "running") else len(tags), status_tag(status))
        tags.append(EVERY_JOB_TAG)
        jobs: list[Job] = []
        while len(jobs) < limit:
            records = self._store.tagged(tags[0], before, max(limit, 20))
            if not records:
                break
            jobs += [record.to_job() for record in records if record.tags().issuperset(tags)]
            before = records[-1].context.id
        return jobs[:limit]

    def cancel(self, job_id: str) -> Job:
        self._apply(job_id, transitions.cancel)
        return self.job(job_id)

    def claim(self, unit: UnitName) -> Claim | None:
        token = secrets.token_hex(8)

        def step(change: Change) -> Claim | None:
            attempt = transitions.claim(change, unit, token)
            return Claim(unit, token, attempt, change.record.context) if attempt else None

        return self._apply(unit.job_id, step)

    def earlier_results(self, unit: UnitName) -> Results:
        results: dict[str, list[UnitResult]] = {}
        for name, result in sorted(self._store.results(unit.job_id).items()):
            if name.stage != unit.stage:
                results.setdefault(name.stage, []).append(result)
        return results

    def renew(self, claim: Claim, done_bytes: int) -> bool:
        unit, token = claim.unit, claim.token
        return self._apply(unit.job_id, lambda c: transitions.renew(c, unit, token, done_bytes))

    def commit(self, claim: Claim, result: UnitResult) -> bool:
        unit, token = claim.unit, claim.token
        return self._apply(unit.job_id, lambda c: transitions.commit(c, unit, token, result))

    def fail(self, claim: Claim, error: Failure, retry: transitions.Retry) -> None:
        unit, token = claim.unit, claim.token
        self._apply(unit.job_id, lambda c: transitions.fail(c, unit, token, error, retry))

    def hand_back(self, claim: Claim) -> None:
        unit, token = claim.unit, claim.token
        self._apply(unit.job_id, lambda c: transitions.hand_back(c, unit, token))

    def reap(self, expire_leases: bool) -> None:
        """Restarts units whose worker or message was lost, and those that have rested."""
        overdue = self._store.overdue()
        empty = self._queues.empty_queues() if overdue else ()
        for job_id in overdue:
            try:
                self._apply(job_id, lambda change: transitions.reap(change, expire_leases, empty))
            except (UnknownJobError, ValidationError) as error:
                # One lost or unreadable record must not stop every other job from recovering.
                _log.error("job %s cannot be read: %s", job_id, error)

    def probe(self) -> None:
        """Raises unless the store answers."""
        self._store.tagged(EVERY_JOB_TAG, None, 1)

    def _apply(self, job_id: str, step: Callable[[Change], T]) -> T:
        answer, messages = self._store.update(job_id, lambda c: (step(c), c.messages))
        self._send(messages)
        return answer

    def _send(self, messages: Sequence[Message]) -> None:
        try:
            if messages:
                self._queues.send(messages)
        except TransientError as error:
            _log.warning("job %s waits for the reaper: %s", messages[0].unit.job_id, error)
