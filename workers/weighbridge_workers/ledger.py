"""The ledger owns every job's state. Queues only tell workers that a unit may be claimed."""

import logging
import secrets
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from pydantic import ValidationError

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError, TransientError, WeighbridgeError
from weighbridge.contract.job import Failure, Job, StageName, Status
from weighbridge.contract.versions import NewerFormatError
from weighbridge.stages.protocol import JobContext, Results, UnitResult
from weighbridge.storage.retries import outage_seconds
from weighbridge_workers import archive, transitions
from weighbridge_workers.outages import OutageWait
from weighbridge_workers.records import (
    EVERY_JOB_TAG,
    UNFINISHED_JOBS,
    Change,
    Idempotency,
    JobRecord,
    QueueMessage,
    UnitName,
    label_tag,
    status_tag,
)
from weighbridge_workers.roster import Roster
from weighbridge_workers.stores.protocol import (
    RECORDS_PER_READ,
    LedgerStore,
    LedgerUnavailableError,
    T,
    UnknownJobError,
)
from weighbridge_workers.unit_messages import RetryTime

_JOBS_PER_SWEEP = 500
_ARCHIVE_DOWN_SECONDS = 30
# A unit that runs again, after the ledger has lost what followed it, fails with one of these.
_CODES_OF_LOST_WRITES = {
    ErrorCode.DESTINATION_BUSY,
    ErrorCode.DESTINATION_NOT_EMPTY,
    ErrorCode.FILE_CHANGED,
    ErrorCode.NOT_FOUND,
}

_log = logging.getLogger(__name__)


class Queues(Protocol):
    """Queues deliver messages to workers. Both methods may raise `TransientError`."""

    def send(self, messages: Sequence[QueueMessage]) -> None: ...

    def empty_queues(self) -> Collection[str]: ...


@dataclass(frozen=True)
class UnitClaim:
    """A claim is the right to run a unit. Only the latest claim can renew or commit it."""

    unit: UnitName
    token: str
    attempt: int
    context: JobContext
    needs: Sequence[int] = ()
    """The unit takes up the results of these units of its own stage."""


class Ledger:
    def __init__(
        self,
        store: LedgerStore,
        queues: Queues,
        *,
        archives: bool = False,
        workers_can_join: bool = True,
    ) -> None:
        """With `archives`, each job's final record also goes to its workspace.

        Unless `workers_can_join`, no unit waits for a GPU worker that is not there.
        """
        self.store = store
        self.roster = Roster(store)
        self._queues = queues
        self._archives = archives
        self._workers_can_join = workers_can_join
        self._outage_seconds = outage_seconds()
        self._archive_failed_at = float("-inf")

    def submit(
        self, context: JobContext, key: Idempotency | None = None, limit: float = float("inf")
    ) -> Job:
        """Returns the new job, or the one that was first submitted under `key`."""
        known = self.store.tagged(key.tag, None, 1) if key else []
        record = known[0] if known else self._insert(context, key, limit)
        return self.job_for_key(key, record)

    def job_for_key(self, key: Idempotency | None, record: JobRecord) -> Job:
        """Returns the job that `key` made, unless it was made from another request."""
        if record.idempotency != key:
            raise RequestError(
                ErrorCode.IDEMPOTENCY_KEY_REUSED,
                f"this Idempotency-Key made job {record.context.id} from another request; "
                "send that request again, or use a new key",
            )
        return self._describe([record])[0]

    def _insert(self, context: JobContext, key: Idempotency | None, limit: float) -> JobRecord:
        if self.store.counts().get(UNFINISHED_JOBS, 0) >= limit:
            raise TransientError(
                ErrorCode.TOO_MANY_JOBS,
                f"{limit} jobs are queued or running, which is this service's limit "
                "(WEIGHBRIDGE_MAX_JOBS); submit again when some have ended",
            )
        change = transitions.submit(context, self.store.now(), key)
        change.counts.update(change.record.work_counts())
        record = self.store.insert(change)
        if record.context.id == context.id:
            _log.info("submitted", extra={"job_id": context.id})
            self._send(change.messages)
        return record

    def job(self, job_id: str) -> Job:
        record = self.store.get(job_id)
        archiving = record.follow_ups.get("archive")
        if archiving and archiving.attempts == 0 and not self.archive_is_down:
            self.archive_ended(record)  # Whoever has seen a job end can count on its record.
        return self._describe([record])[0]

    def context(self, job_id: str) -> JobContext:
        return self.store.get(job_id).context

    def jobs(
        self, status: Status | None = None, labels: Sequence[str] = (), before: str | None = None
    ) -> Iterator[Job]:
        """Yields the jobs that have the status and every `name=value` label, the newest first."""
        tags = [label_tag(label) for label in labels]
        if status:
            tags.append(status_tag(status))
        if len(tags) > 1:
            tags = [self.store.rarest(tags), *tags]
        tags.append(EVERY_JOB_TAG)
        while records := self.store.tagged(tags[0], before, RECORDS_PER_READ):
            yield from self._describe([r for r in records if r.tags().issuperset(tags)])
            before = records[-1].context.id

    def _describe(self, records: Sequence[JobRecord]) -> list[Job]:
        served = self.roster.served_queues() if any(r.is_waiting for r in records) else ()
        return [record.to_job(served) for record in records]

    def cancel(self, job_id: str) -> Job:
        self.apply(job_id, partial(transitions.cancel, lost_writes_at=self.store.last_loss()))
        return self.job(job_id)

    def claim(self, unit: UnitName, worker: str | None = None) -> UnitClaim | None:
        token = secrets.token_hex(8)

        def step(change: Change) -> UnitClaim | None:
            attempt = transitions.claim(change, unit, token, worker)
            work = change.record.work_of(unit.stage)
            if not attempt or not work:
                return None
            needs = work.stage.needs(unit.number)
            return UnitClaim(unit, token, attempt, change.record.context, needs)

        return self.apply(unit.job_id, step)

    def earlier_results(self, unit: UnitName, needs: Sequence[int] = ()) -> Results:
        results: dict[str, list[UnitResult]] = {}
        for name, result in sorted(self.store.results(unit.job_id).items()):
            if name.stage != unit.stage or name.number in needs:
                of_stage = results.setdefault(name.stage, [])
                of_stage += [*({} for _ in range(len(of_stage), name.number)), result]
        return results

    def renew(self, claim: UnitClaim, done_bytes: int) -> bool:
        unit, token = claim.unit, claim.token
        return self.store.update(
            unit.job_id, lambda c: transitions.renew(c, unit, token, done_bytes)
        )

    def commit(self, claim: UnitClaim, result: UnitResult) -> bool:
        unit, token = claim.unit, claim.token
        return self.apply(unit.job_id, lambda c: transitions.commit(c, unit, token, result))

    def fail(
        self,
        claim: UnitClaim,
        error: Failure,
        retry: RetryTime,
        retry_after: float | None = None,
    ) -> None:
        """Ends an attempt. In an outage, the server may have named `retry_after`."""
        if error.code == ErrorCode.ENDED_BEFORE and self.restore_ending(claim.context):
            return
        unit, token = claim.unit, claim.token
        policy = OutageWait(self._outage_seconds, retry_after) if retry == "later" else retry
        if error.code in _CODES_OF_LOST_WRITES:
            error = self._attribute_to_lost_writes(unit, error)
        self.apply(unit.job_id, lambda c: transitions.fail(c, unit, token, error, policy))

    def _attribute_to_lost_writes(self, unit: UnitName, error: Failure) -> Failure:
        record = self.store.get(unit.job_id)
        if unit.stage == StageName.PLAN or self.store.last_loss() <= record.created_at:
            return error
        message = (
            f"the ledger lost its last writes while the job ran; retry the job ({error.message})"
        )
        return Failure(code=ErrorCode.LEDGER_LOST, message=message)

    def hand_back(self, claim: UnitClaim) -> None:
        unit, token = claim.unit, claim.token
        self.apply(unit.job_id, lambda c: transitions.hand_back(c, unit, token))

    def reap(self, expire_leases: bool) -> None:
        """Restarts units whose worker or message was lost, and those that have rested."""
        overdue = self.store.overdue(_JOBS_PER_SWEEP)
        empty = self._queues.empty_queues() if overdue else ()
        self._apply_to_all(overdue, lambda change: transitions.reap(change, expire_leases, empty))

    def recover(self) -> None:
        """Queues all unfinished work again. No worker may be running."""
        self._apply_to_all(self.store.unfinished(), transitions.recover)

    def _apply_to_all(self, job_ids: Sequence[str], step: Callable[[Change], None]) -> None:
        for job_id in job_ids:
            try:
                self.apply(job_id, step)
            except UnknownJobError:
                _log.error("its record has gone from the ledger", extra={"job_id": job_id})
                self.store.note_lost_job(job_id)
            except NewerFormatError as error:
                _log.error("its record cannot be read: %s", error, extra={"job_id": job_id})

    def restore(self, change: Change) -> None:
        """Stores a job that was loaded from the archive, unless the ledger has it."""
        record = change.record
        change.counts.update(record.work_counts())
        if self.store.insert(change).context.id != record.context.id:
            # Its key has made another job since.
            self.store.insert(
                replace(change, record=record.model_copy(update={"idempotency": None}))
            )
        _log.warning("restored as %s", record.status, extra={"job_id": record.context.id})

    def restore_ending(self, context: JobContext) -> bool:
        """Ends a job as the archive says that it did. Returns False if it knows of no end."""
        ending = archive.load_ending(context.workspace, self.store.now())
        if ending is None:
            return False
        self.apply(context.id, partial(transitions.adopt_ending, archived=ending))
        return True

    def archive_ended(self, record: JobRecord) -> bool:
        """Returns whether the job's final record is now in its workspace."""
        job_id = record.context.id
        if not self._archives:
            return False
        events = self.store.events(job_id, 0, record.event_count)
        if not self.try_archive(job_id, partial(archive.save_ending, record, events)):
            return False
        self.store.update(job_id, lambda c: transitions.finish_archiving(c, record.event_count))
        return True

    @property
    def archive_is_down(self) -> bool:
        """Tells whether the result store failed lately, so that no caller should wait on it."""
        return time.monotonic() - self._archive_failed_at < _ARCHIVE_DOWN_SECONDS

    def try_archive(self, job_id: str, work: Callable[[], object]) -> bool:
        """Returns whether `work` on the result store succeeded."""
        try:
            work()
        except LedgerUnavailableError:
            raise
        except (WeighbridgeError, ValidationError) as error:
            _log.warning("the archive must wait: %s", error, extra={"job_id": job_id})
            if isinstance(error, TransientError):
                self._archive_failed_at = time.monotonic()
            return False
        self._archive_failed_at = float("-inf")
        return True

    def apply(self, job_id: str, step: Callable[[Change], T]) -> T:
        """Stores one transition with its counts, and then sends its messages."""
        served = self.roster.served_queues()

        def counted(change: Change) -> tuple[T, Change]:
            change.served_queues, change.workers_can_join = served, self._workers_can_join
            before = change.record.work_counts()
            answer = step(change)
            after = change.record.work_counts()
            for name in {*before, *after}:
                change.counts[name] += after.get(name, 0) - before.get(name, 0)
            return answer, change

        answer, change = self.store.update(job_id, counted)
        self._send(change.messages)
        if change.is_restored:
            _log.warning("restored as %s", change.record.status, extra={"job_id": job_id})
        elif change.events and change.events[-1].type == "ended":
            _log.info("ended as %s", change.record.status, extra={"job_id": job_id})
            if not self.archive_is_down:
                self.archive_ended(change.record)
        return answer

    def _send(self, messages: Sequence[QueueMessage]) -> None:
        try:
            if messages:
                self._queues.send(messages)
        except TransientError as error:
            job_id = messages[0].unit.job_id
            _log.warning("waits for the reaper: %s", error, extra={"job_id": job_id})
