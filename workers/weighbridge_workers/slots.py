"""In embedded mode, the workers are threads that each supervise one subprocess."""

import logging
import threading
from collections import deque
from collections.abc import Collection, Sequence
from typing import Self

from weighbridge.contract.job import Job, StageName
from weighbridge.stages.protocol import MODEL_STAGES
from weighbridge_kernels.cpu import core_count, thread_count
from weighbridge_workers.ledger import Ledger
from weighbridge_workers.reaper import Reaper
from weighbridge_workers.records import QUEUES, QueueMessage, UnitName
from weighbridge_workers.roster import new_worker, queues_of_this_machine
from weighbridge_workers.stores.protocol import LedgerStore
from weighbridge_workers.supervisor import STALL_SECONDS, Supervisor, Timing
from weighbridge_workers.unit_messages import LoadTorch
from weighbridge_workers.unit_process import UnitProcess

_HEARTBEAT_SECONDS = 0.25

_log = logging.getLogger(__name__)


class LocalSlots:
    """Each of the processes gets a slot. No other worker may use the same store."""

    def __init__(
        self,
        store: LedgerStore,
        processes: Sequence[UnitProcess],
        stall_seconds: float = STALL_SECONDS,
        archives: bool = False,
        spare: UnitProcess | None = None,
    ) -> None:
        """If a job will run a model, `spare` takes its other work from the slot that planned it.

        That slot loads torch meanwhile, which takes longer than a small model's conversion.
        """
        self._spare = spare
        self._only_for_models: UnitProcess | None = None
        self.ledger = Ledger(store, self, archives=archives, workers_can_join=False)
        self._worker = new_worker(queues_of_this_machine(), len(processes))
        self._timing = Timing(_HEARTBEAT_SECONDS, stall_seconds)
        self._queue: deque[UnitName] = deque()
        self._running: dict[UnitProcess, UnitName | None] = dict.fromkeys(processes)
        self._changed = threading.Condition()
        self._stopping = threading.Event()
        reaper = Reaper(self.ledger, self._worker)
        self._threads = [
            threading.Thread(target=reaper.run_until, args=[self._stopping]),
            *(threading.Thread(target=self._serve, args=[process]) for process in processes),
        ]

    def __enter__(self) -> Self:
        self.ledger.roster.announce(self._worker)
        self.ledger.recover()
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Stops running units and hands them back, for the next start to take up."""
        with self._changed:
            self._stopping.set()
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def add(self, process: UnitProcess) -> None:
        """Opens one more slot, inside the `with` block. The roster does not count it."""
        with self._changed:
            self._running[process] = None
        thread = threading.Thread(target=self._serve, args=[process])
        thread.start()
        self._threads.append(thread)

    def send(self, messages: Sequence[QueueMessage]) -> None:
        with self._changed:
            self._queue.extendleft(message.unit for message in reversed(messages) if message.urgent)
            self._queue.extend(message.unit for message in messages if not message.urgent)
            self._changed.notify_all()

    def empty_queues(self) -> Collection[str]:
        return () if self._queue else QUEUES

    def wait(self, job_id: str, seconds: float) -> Job:
        """Returns the job as soon as it has ended or the time is up."""
        with self._changed:
            self._changed.wait_for(lambda: self.ledger.job(job_id).finished_at, seconds)
        return self.ledger.job(job_id)

    def _serve(self, process: UnitProcess) -> None:
        supervisor = Supervisor(self.ledger, self._worker.id, process, self._stopping, self._timing)
        process.start()
        while unit := self._next_unit(process):
            try:
                supervisor.run(unit)
                if unit.stage == StageName.PLAN:
                    self._prepare_for_models(process, unit.job_id)
            except Exception:
                _log.exception("left to the reaper", extra={"job_id": unit.job_id})
            with self._changed:
                self._running[process] = None
                self._changed.notify_all()
        process.stop()

    def _prepare_for_models(self, process: UnitProcess, job_id: str) -> None:
        if self._spare is None:
            return
        record = self.ledger.store.get(job_id)
        if any(stage.name in MODEL_STAGES for stage in (record.stage, *record.later_stages)):
            spare, self._spare, self._only_for_models = self._spare, None, process
            self.add(spare)
            process.send(LoadTorch())

    def _next_unit(self, process: UnitProcess) -> UnitName | None:
        with self._changed:
            while not self._stopping.is_set():
                if unit := next((u for u in self._queue if self._suits(process, u)), None):
                    self._queue.remove(unit)
                    self._running[process] = unit
                    self._changed.notify_all()  # Another slot may have left units to this one.
                    return unit
                self._changed.wait()
        return None

    def _suits(self, process: UnitProcess, unit: UnitName) -> bool:
        """Keeps a job's models within the cores, and leaves them to an idle slot that has torch."""
        if unit.stage not in MODEL_STAGES:
            return process is not self._only_for_models
        running = filter(None, self._running.values())
        rivals = sum(u.job_id == unit.job_id and u.stage in MODEL_STAGES for u in running)
        if rivals and (rivals + 1) * thread_count() > core_count():
            return False
        idle = (other for other, its_unit in self._running.items() if its_unit is None)
        warm = [other for other in idle if other.has_torch or other is self._only_for_models]
        return not warm or process in warm
