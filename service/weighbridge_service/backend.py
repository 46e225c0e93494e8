"""The backend is what the API works on: SQLite and local slots, or Redis and Celery."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError, StorageError
from weighbridge.contract.job import Job
from weighbridge.stages.reference_cache import ReferenceCache, cache_in
from weighbridge.storage.locations import join
from weighbridge_service.admission import Admission
from weighbridge_service.background import repeating
from weighbridge_service.expiry import expire_jobs
from weighbridge_service.follow_ups import FollowUpRunner
from weighbridge_service.readiness import ResultStoreProbe
from weighbridge_service.restoration import Restorer
from weighbridge_service.settings import ServiceSettings
from weighbridge_workers.abandon_slot import abandon_slot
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
    settings: ServiceSettings
    ledger: Ledger
    admission: Admission
    restorer: Restorer
    store_probe: ResultStoreProbe
    stopping: threading.Event = field(default_factory=threading.Event)
    """This event is set when the API begins to shut down."""

    def job(self, job_id: str) -> Job:
        """Returns the job, from the result store if the ledger has lost it."""
        try:
            return self.ledger.job(job_id)
        except UnknownJobError as error:
            if not self.restorer.restore(job_id):
                raise RequestError.relayed(error.code, error.message) from None
        return self.ledger.job(job_id)

    def probe(self) -> None:
        """Raises if the ledger does not take a write, or if the result store refuses one."""
        self.ledger.store.add_counts({"probes": 1})
        self.store_probe.check()


@contextmanager
def open_backend(settings: ServiceSettings) -> Iterator[Backend]:
    allow = (*settings.allow, settings.result_store)
    admission = Admission(
        settings.result_store, allow, settings.ledger_folder, settings.webhook_allow
    )
    workspaces, retention = join(settings.result_store, "jobs"), settings.retention_days * 86_400
    with _open_ledger(settings) as ledger:
        archive = Archive(workspaces)
        restorer = Restorer(ledger, archive)
        expire = partial(expire_jobs, ledger.store, archive, retention)
        with (
            abandon_slot(ledger, settings.stall_seconds),
            repeating(restorer.catch_up, 1),
            repeating(FollowUpRunner(ledger, settings).start_due, 0.5),
            repeating(expire, min(600, max(1, retention / 10))),
            repeating(ReferenceCache(cache_in(settings.result_store)).prune, 600),
        ):
            yield Backend(settings, ledger, admission, restorer, ResultStoreProbe(workspaces))


@contextmanager
def _open_ledger(settings: ServiceSettings) -> Iterator[Ledger]:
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
        # Embedded mode does without Celery and Redis.
        from weighbridge_workers.celery_queues import CeleryQueues
        from weighbridge_workers.stores.redis import RedisStore

        with closing(RedisStore(settings.redis_url)) as shared_store:
            shared_store.check_setup()
            ledger = Ledger(shared_store, CeleryQueues(settings.redis_url), archives=True)
            # The API's own reaper keeps the queues' depths true when the last worker has died.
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
        raise RequestError(ErrorCode.DATA_FOLDER_LOCKED, message) from None
    except OSError as error:
        raise StorageError(
            ErrorCode.NOT_WRITABLE, f"cannot write {folder}: {error.strerror}"
        ) from None
    try:
        yield
    finally:
        lock.release()
