"""What stands behind the API: SQLite and local slots, or Redis and Celery."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from weighbridge.errors import RequestError, StorageError
from weighbridge.storage.locations import join, open_folder
from weighbridge_service.admission import Admission
from weighbridge_service.settings import Settings
from weighbridge_workers.ledger import Ledger
from weighbridge_workers.slots import LocalSlots
from weighbridge_workers.stores.sqlite import SqliteStore
from weighbridge_workers.unit_process import UnitProcess

EMBEDDED_SLOTS = 2


@dataclass(frozen=True)
class Backend:
    ledger: Ledger
    admission: Admission

    def probe(self) -> None:
        """Raises unless the ledger answers and the store can be written."""
        self.ledger.probe()
        open_folder(join(self.admission.store, "jobs")).probe()


@contextmanager
def open_backend(settings: Settings) -> Iterator[Backend]:
    admission = Admission(settings.store, (*settings.allow, settings.store), settings.ledger_folder)
    with _open_ledger(settings) as ledger:
        yield Backend(ledger, admission)


@contextmanager
def _open_ledger(settings: Settings) -> Iterator[Ledger]:
    if settings.ledger_folder:
        folder = settings.ledger_folder
        with (
            _locked(folder),
            closing(SqliteStore(folder / "ledger.sqlite")) as store,
            LocalSlots(store, [UnitProcess() for _ in range(EMBEDDED_SLOTS)]) as slots,
        ):
            yield slots.ledger
    elif settings.redis_url:
        from weighbridge_workers.celery_queues import CeleryQueues
        from weighbridge_workers.stores.redis import RedisStore

        with closing(RedisStore(settings.redis_url)) as shared_store:
            yield Ledger(shared_store, CeleryQueues(settings.redis_url))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / "lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        message = f"another `weighbridge serve` uses {folder.parent}; stop it or change --data-dir"
        raise RequestError("data_folder_locked", message) from None
    except OSError as error:
        raise StorageError("not_writable", f"cannot write {folder}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()
