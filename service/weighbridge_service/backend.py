"""What stands behind the API: SQLite and local slots, or Redis and Celery."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from weighbridge.errors import RequestError, StorageError
from weighbridge.job import Job
from weighbridge.storage.locations import join, open_folder
from weighbridge_service.admission import Admission
from weighbridge_service.housekeeping import Housekeeper
from weighbridge_service.settings import Settings
from weighbridge_workers.archive import Archive
from weighbridge_workers.ledger import Ledger
from weighbridge_workers.reaper import Reaper
from weighbridge_workers.slots import LocalSlots
from weighbridge_workers.stores.protocol import UnknownJobError
from weighbridge_workers.stores.sqlite import SqliteStore
from weighbridge_workers.unit_process import UnitProcess

EMBEDDED_SLOTS = 2


@dataclass(frozen=True)
class Backend:
    settings: Settings
    ledger: Ledger
    admission: Admission
    housekeeper: Housekeeper

    def job(self, job_id: str) -> Job:
        """From the result store, if the ledger has lost it."""
        try:
            return self.ledger.job(job_id)
        except UnknownJobError:
            if not self.housekeeper.restore(job_id):
                raise
        return self.ledger.job(job_id)

    def probe(self) -> None:
        """Raises unless the ledger answers and the store can be written."""
        self.ledger.store.counts()
        open_folder(join(self.settings.store, "jobs")).probe()


@contextmanager
def open_backend(settings: Settings) -> Iterator[Backend]:
    allow = (*settings.allow, settings.store)
    admission = Admission(settings.store, allow, settings.ledger_folder, settings.webhook_allow)
    with _open_ledger(settings) as ledger:
        housekeeper = Housekeeper(ledger, Archive(join(settings.store, "jobs")), settings)
        with housekeeper.running():
            yield Backend(settings, ledger, admission, housekeeper)


@contextmanager
def _open_ledger(settings: Settings) -> Iterator[Ledger]:
    if settings.ledger_folder:
        folder = settings.ledger_folder
        processes = [UnitProcess() for _ in range(EMBEDDED_SLOTS)]
        with (
            _locked(folder),
            closing(SqliteStore(folder / "ledger.sqlite")) as store,
            LocalSlots(store, processes, settings.stall_seconds, archives=True) as slots,
        ):
            yield slots.ledger
    elif settings.redis_url:
        from weighbridge_workers.celery_queues import CeleryQueues
        from weighbridge_workers.stores.redis import RedisStore

        with closing(RedisStore(settings.redis_url)) as shared_store:
            ledger = Ledger(shared_store, CeleryQueues(settings.redis_url), archives=True)
            # With it, the queues' depths stay true when the last worker has died.
            stopping = threading.Event()
            threading.Thread(target=Reaper(ledger).run_until, args=[stopping], daemon=True).start()
            try:
                yield ledger
            finally:
                stopping.set()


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
