"""The ledger needs these operations of a database, which knows nothing of what they mean."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import TransientError, WeighbridgeError
from weighbridge.contract.job import Event, Worker
from weighbridge.stages.protocol import UnitResult
from weighbridge_workers.records import Change, JobRecord, UnitName

T = TypeVar("T")

RECORDS_PER_READ = 20
"""Reads are kept small, as a record holds its request, which may have 1 MiB."""


class UnknownJobError(WeighbridgeError):
    def __init__(self, job_id: str) -> None:
        super().__init__(ErrorCode.JOB_NOT_FOUND, f"there is no job {job_id!r}")


class LedgerUnavailableError(TransientError):
    def __init__(self, cause: Exception) -> None:
        super().__init__(ErrorCode.LEDGER_UNAVAILABLE, f"the ledger cannot be used: {cause}")


class LedgerStore(Protocol):
    """Any method of a store may raise `LedgerUnavailableError`."""

    def now(self) -> float: ...

    def last_loss(self) -> float:
        """Looks for lost writes, and returns when any process last found some, or 0."""

    def note_lost_job(self, job_id: str) -> None:
        """Takes a job whose record has gone off the lists of due work, and notes a loss."""

    def recount(self) -> None:
        """Makes the counts of unfinished work agree with the records, some of which have gone."""

    def missing(self, job_ids: Sequence[str]) -> list[str]:
        """Returns those of the ids that have no record."""

    def insert(self, change: Change) -> JobRecord:
        """Returns the new record, or else the one that has its id or its idempotency key."""

    def delete(self, record: JobRecord) -> None: ...

    def get(self, job_id: str) -> JobRecord:
        """Returns the record, or raises `UnknownJobError`, as `update` does too."""

    def update(self, job_id: str, step: Callable[[Change], T]) -> T:
        """Stores all of what `step` does or, if it raises, none. `step` may run twice."""

    def results(self, job_id: str) -> dict[UnitName, UnitResult]:
        """Returns the units' results, which are dropped when the job ends."""

    def events(self, job_id: str, after: int, limit: int) -> list[Event]: ...

    def tagged(self, tag: str, before: str | None, limit: int) -> list[JobRecord]:
        """Returns the newest records with this tag whose ids sort below `before`."""

    def rarest(self, tags: Sequence[str]) -> str:
        """Returns one of the tags that the fewest jobs have."""

    def overdue(self, limit: int, ended: bool = False) -> list[str]:
        """Returns the unfinished jobs, or the ended ones, whose `due` is longest past."""

    def unfinished(self) -> list[str]: ...

    def counts(self) -> dict[str, float]: ...

    def add_counts(self, counts: Mapping[str, float]) -> None: ...

    def put_worker(self, worker: Worker, until: float) -> None: ...

    def workers(self) -> list[Worker]:
        """Returns the workers whose `until` has not passed."""

    def close(self) -> None: ...
