"""Cluster mode's workers: each process of Celery's pool supervises one subprocess."""

import logging
import mmap
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from celery import signals

from weighbridge.errors import TransientError
from weighbridge_workers.celery_queues import TASK_NAME, CeleryQueues
from weighbridge_workers.ledger import Ledger
from weighbridge_workers.reaper import Reaper
from weighbridge_workers.records import UnitName
from weighbridge_workers.roster import new_worker
from weighbridge_workers.stores.redis import TIMEOUT_SECONDS, RedisStore
from weighbridge_workers.supervisor import Pace, Supervisor
from weighbridge_workers.unit_process import UnitProcess

_HEARTBEAT_SECONDS = 1.0

_log = logging.getLogger(__name__)


class _SharedFlag:
    """Seen by forked processes. It has no lock that a killed one could leave taken."""

    def __init__(self) -> None:
        self._byte = mmap.mmap(-1, 1)

    def set(self) -> None:
        self._byte[0] = 1

    def is_set(self) -> bool:
        return bool(self._byte[0])


def run_worker(
    redis_url: str,
    queue_names: Sequence[str],
    concurrency: int,
    stall_seconds: float,
    heartbeat: Path | None,
) -> int:
    """Serves until SIGTERM or Ctrl-C, hands running units back, and returns an exit status."""
    # For the units' subprocesses. glibc would keep freed bands for each thread that waits on S3.
    os.environ.setdefault("MALLOC_ARENA_MAX", "2")
    queues = CeleryQueues(redis_url)
    stopping = _SharedFlag()
    # The pool's processes each get a copy of these by fork. The main process must not use them.
    process = UnitProcess()
    ledger = Ledger(RedisStore(redis_url), queues, archives=True)
    this_worker = new_worker(list(queue_names), concurrency)
    pace = Pace(_HEARTBEAT_SECONDS, stall_seconds)
    supervisor = Supervisor(ledger, this_worker.id, process, stopping, pace)

    @queues.app.task(name=TASK_NAME, shared=False, lazy=False)
    def run_unit(job_id: str, stage: str, number: int) -> None:
        supervisor.run(UnitName(job_id, stage, number))

    # It does not archive, since the pool may fork while a thread of this process holds a lock.
    main_ledger = Ledger(RedisStore(redis_url), CeleryQueues(redis_url))
    has_stopped = threading.Event()
    reaper = threading.Thread(
        target=Reaper(main_ledger, this_worker).run_until,
        args=[has_stopped, heartbeat],
        daemon=True,
    )

    def on_ready(**_: object) -> None:
        with suppress(TransientError):
            main_ledger.roster.announce(this_worker)
        reaper.start()
        _log.info("ready for %d units at a time from %s", concurrency, ", ".join(queue_names))

    signals.worker_ready.connect(on_ready, weak=False)
    signals.worker_process_init.connect(lambda **_: process.start(), weak=False)
    # Celery's warm shutdown waits for running tasks. This makes them return at once.
    signals.worker_shutting_down.connect(lambda **_: stopping.set(), weak=False)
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
    if reaper.is_alive():
        reaper.join(TIMEOUT_SECONDS)
    with suppress(TransientError):
        main_ledger.roster.retire(this_worker)
    return int(worker.exitcode or 0)
