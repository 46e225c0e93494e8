"""The roster tells which workers are alive, what they do, and how much work waits for them."""

import secrets
import socket
from importlib.metadata import version
from pathlib import Path

from weighbridge.contract.job import Fleet, Queue, RunningUnit, Worker
from weighbridge_workers.records import CPU_QUEUE, QUEUES, utc_datetime, worker_tag
from weighbridge_workers.stores.protocol import LedgerStore
from weighbridge_workers.transitions import LEASE_SECONDS

GPU_DEVICE_FILE = Path("/dev/nvidiactl")
"""NVIDIA's driver makes this file. Looking for it is much faster than asking torch."""


def queues_of_this_machine() -> list[str]:
    return list(QUEUES) if GPU_DEVICE_FILE.exists() else [CPU_QUEUE]


def new_worker(queues: list[str], slots: int) -> Worker:
    return Worker(
        id=f"{socket.gethostname()}-{secrets.token_hex(3)}",
        queues=queues,
        slots=slots,
        version=version("weighbridge"),
        seen_at=utc_datetime(0),
    )


class Roster:
    def __init__(self, store: LedgerStore) -> None:
        self._store = store

    def announce(self, worker: Worker) -> None:
        """Makes the worker count as alive for one more lease."""
        now = self._store.now()
        seen = worker.model_copy(update={"seen_at": utc_datetime(now)})
        self._store.put_worker(seen, until=now + LEASE_SECONDS)

    def retire(self, worker: Worker) -> None:
        self._store.put_worker(worker, until=0)

    def served_queues(self) -> set[str]:
        return {queue for worker in self._store.workers() for queue in worker.queues}

    def queues(self) -> list[Queue]:
        counts, workers = self._store.counts(), self._store.workers()
        return [
            Queue(
                name=name,
                waiting=round(counts.get(f"waiting/{name}", 0)),
                running=round(counts.get(f"running/{name}", 0)),
                slots=sum(worker.slots for worker in workers if name in worker.queues),
            )
            for name in QUEUES
        ]

    def fleet(self) -> Fleet:
        workers = [
            worker.model_copy(update={"running": self._running(worker)})
            for worker in sorted(self._store.workers(), key=lambda worker: worker.id)
        ]
        return Fleet(workers=workers, queues=self.queues())

    def _running(self, worker: Worker) -> list[RunningUnit]:
        return [
            RunningUnit(
                job_id=record.context.id,
                stage=work.stage.name,
                unit=number,
                started_at=utc_datetime(unit.since),
            )
            for record in self._store.tagged(worker_tag(worker.id), None, worker.slots)
            for work, number, unit in record.open_units()
            if unit.worker == worker.id
        ]
