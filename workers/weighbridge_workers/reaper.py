"""Looks after overdue units. Every worker and API process runs one; they need no leader."""

import logging
import threading
import time
from contextlib import suppress
from pathlib import Path

from weighbridge.errors import TransientError
from weighbridge.job import Worker
from weighbridge_workers.ledger import Ledger
from weighbridge_workers.transitions import LEASE_SECONDS

SWEEP_SECONDS = 1.0

_log = logging.getLogger(__name__)


class Reaper:
    """Expires leases only after it has reached the ledger for a whole lease without a break.

    During an outage, or while the machine sleeps, healthy workers cannot renew either. They get
    the time to do so before they are taken for dead.
    """

    def __init__(self, ledger: Ledger, worker: Worker | None = None) -> None:
        """Each sweep also says that `worker` is alive."""
        self._ledger = ledger
        self._worker = worker
        self._watching_since = self._last_sweep = float("-inf")

    def run_until(self, stopping: threading.Event, heartbeat: Path | None = None) -> None:
        """Touches `heartbeat` once it has reached the ledger, and then also through outages."""
        while not stopping.is_set():
            try:
                self.sweep(time.time())
            except TransientError as error:
                _log.warning("%s", error)
            except Exception:
                _log.exception("the reaper's sweep failed")
            if heartbeat and self._last_sweep > 0:
                with suppress(OSError):
                    heartbeat.touch()
            stopping.wait(SWEEP_SECONDS)

    def sweep(self, now: float) -> None:
        if now - self._last_sweep > LEASE_SECONDS / 2:
            self._watching_since = now
        if self._worker:
            self._ledger.roster.announce(self._worker)
        self._ledger.reap(expire_leases=now - self._watching_since >= LEASE_SECONDS)
        self._last_sweep = now
