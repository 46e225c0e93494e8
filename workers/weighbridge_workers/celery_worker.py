"""In cluster mode, each process of Celery's pool supervises one subprocess."""

import logging
import math
import mmap
import os
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from celery import signals
from tenacity import Retrying, before_sleep_log, retry_if_exception_type, wait_fixed

from weighbridge.contract.errors import TransientError
from weighbridge_workers.celery_queues import TASK_NAME, CeleryQueues
from weighbridge_workers.ledger import Ledger
from weighbridge_workers.reaper import Reaper
from weighbridge_workers.records import UnitName
from weighbridge_workers.roster import new_worker
from weighbridge_workers.stores.redis import RedisStore
from weighbridge_workers.stores.redis_connection import TIMEOUT_SECONDS
from weighbridge_workers.supervisor import Supervisor, Timing
from weighbridge_workers.unit_process import UnitProcess

_HEARTBEAT_SECONDS = 1.0

_log = logging.getLogger(__name__)


class _SharedFlag:
    """Forked processes share this flag. It has no lock that a killed one could leave taken."""

    def __init__(self) -> None:
        self._time = memoryview(mmap.mmap(-1, 8)).cast("d")
        self._time[0] = math.inf

    def set(self, after_seconds: float = 0) -> None:
        self._time[0] = min(self._time[0], time.monotonic() + after_seconds)

    def is_set(self) -> bool:
        return time.monotonic() >= self._time[0]


def _check_redis(redis_url: str) -> None:
    """Waits for Redis to answer, and raises if it cannot hold a ledger."""
    with closing(RedisStore(redis_url)) as store:
        Retrying(
            retry=retry_if_exception_type(TransientError),
            wait=wait_fixed(_HEARTBEAT_SECONDS),
            before_sleep=before_sleep_log(_log, logging.WARNING),
        )(store.check_setup)


def run_worker(
    redis_url: str,
    queue_names: Sequence[str],
    concurrency: int,
    stall_seconds: float,
    drain_seconds: float,
    heartbeat: Path | None,
) -> int:
    """Serves until SIGTERM or Ctrl-C, and returns an exit status.

    Units that still run after `drain_seconds`, or at a second signal, are handed back.
    """
    # Unit processes inherit this. glibc would keep freed bands for each thread that waits on S3.
    os.environ.setdefault("MALLOC_ARENA_MAX", "2")
    queues = CeleryQueues(redis_url)
    _check_redis(redis_url)
    draining, stopping = _SharedFlag(), _SharedFlag()
    # The pool's processes each get a copy of these by fork. The main process must not use them.
    process = UnitProcess()
    ledger = Ledger(RedisStore(redis_url), queues, archives=True)
    this_worker = new_worker(list(queue_names), concurrency)
    timing = Timing(_HEARTBEAT_SECONDS, stall_seconds)
    supervisor = Supervisor(ledger, this_worker.id, process, stopping, timing)

    @queues.app.task(name=TASK_NAME, shared=False, lazy=False)
    def run_unit(job_id: str, stage: str, number: int) -> None:
        if not draining.is_set():  # Otherwise the reaper sends the message again.
            supervisor.run(UnitName(job_id, stage, number))

    # It does not archive, since the pool may fork while a thread of this process holds a lock.
    main_ledger = Ledger(RedisStore(redis_url), CeleryQueues(redis_url))
    has_stopped = threading.Event()
    reaper = Reaper(main_ledger, this_worker)
    sweeps = threading.Thread(target=reaper.run_until, args=[has_stopped, heartbeat], daemon=True)

    def on_ready(**_: object) -> None:
        with suppress(TransientError):
            main_ledger.roster.announce(this_worker)
        sweeps.start()
        _log.info("ready for %d units at a time from %s", concurrency, ", ".join(queue_names))

    def on_shutdown(**_: object) -> None:
        stopping.set(after_seconds=0 if draining.is_set() else drain_seconds)
        draining.set()
        reaper.worker = this_worker.model_copy(update={"queues": []})

    signals.worker_ready.connect(on_ready, weak=False)
    signals.worker_process_init.connect(lambda **_: process.start(), weak=False)
    # Celery's warm shutdown takes no more tasks, and waits for the running ones to return.
    signals.worker_shutting_down.connect(on_shutdown, weak=False)
    # With any receiver here, Celery leaves the program's logging as it is.
    signals.setup_logging.connect(lambda **_: None, weak=False)

    worker = queues.app.Worker(
        queues=list(queue_names),
        concurrency=concurrency,
        pool_cls="prefork",
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    worker.start()
    has_stopped.set()
    if sweeps.is_alive():
        sweeps.join(TIMEOUT_SECONDS)
    with suppress(TransientError):
        main_ledger.roster.retire(this_worker)
    return int(worker.exitcode or 0)
