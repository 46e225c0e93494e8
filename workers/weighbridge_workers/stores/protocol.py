"""What the ledger needs of a database. A store knows nothing of what a change means."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from weighbridge.errors import TransientError, WeighbridgeError
from weighbridge.stages.protocol import UnitResult
from weighbridge_workers.records import Change, JobRecord, UnitName

T = TypeVar("T")


class UnknownJobError(WeighbridgeError):
    def __init__(self, job_id: str) -> None:
        super().__init__("job_not_found", f"there is no job {job_id!r}")


class LedgerUnavailableError(TransientError):
    def __init__(self, cause: Exception) -> None:
        super().__init__("ledger_unavailable", f"the ledger cannot be used: {cause}")


class Store(Protocol):
    """Any method may raise `LedgerUnavailableError`."""

    def now(self) -> float: ...

    def insert(self, record: JobRecord) -> None: ...

    def get(self, job_id: str) -> JobRecord:
        """Raises `UnknownJobError`, as `update` does."""

    def update(self, job_id: str, step: Callable[[Change], T]) -> T:
        """Stores all of what `step` does or, if it raises, none. It may be called again."""

    def results(self, job_id: str) -> dict[UnitName, UnitResult]: ...

    def tagged(self, tag: str, before: str | None, limit: int) -> list[JobRecord]:
        """The newest records with this tag whose ids sort below `before`."""

    def overdue(self) -> list[str]:
        """The jobs whose `due` has passed."""

    def close(self) -> None: ...
