"""The reaper restarts overdue units. Every worker and API process runs one, with no leader."""

import logging
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from weighbridge.contract.errors import TransientError
from weighbridge.contract.job import Worker
from weighbridge_workers.ledger import Ledger
from weighbridge_workers.scratch import clear_abandoned_folders
from weighbridge_workers.transitions import LEASE_SECONDS

SWEEP_SECONDS = 1.0
_SWEEPS_PER_CLEARING = 10

_log = logging.getLogger(__name__)


class Reaper:
    """A reaper expires leases only after it has reached the ledger for a whole lease on end.

    During an outage, or while the machine sleeps, healthy workers cannot renew either. They get
    the time to do so before they are taken for dead.
    """

    def __init__(self, ledger: Ledger, worker: Worker | None = None) -> None:
        """Each sweep also says that `worker` is alive."""
        self._ledger = ledger
        self.worker = worker
        self._watching_since = self._last_sweep = float("-inf")

    def run_until(self, stopping: threading.Event, heartbeat: Path | None = None) -> None:
        """Touches `heartbeat` once it has reached the ledger, and then also through outages.

        The file is empty while the ledger cannot be written.
        """
        for number in count():
            is_ready = False
            try:
                self.sweep(time.time())
                is_ready = True
            except TransientError as error:
                _log.warning("%s", error)
            except Exception:
                _log.exception("the reaper's sweep failed")
            if heartbeat and self._last_sweep > 0:
                _touch_heartbeat(heartbeat, is_ready)
            if number % _SWEEPS_PER_CLEARING == 0:
                clear_abandoned_folders()
            if stopping.wait(SWEEP_SECONDS):
                return

    def sweep(self, now: float) -> None:
        if now - self._last_sweep > LEASE_SECONDS / 2:
            self._watching_since = now
        if self.worker:
            self._ledger.roster.announce(self.worker)
        self._ledger.reap(expire_leases=now - self._watching_since >= LEASE_SECONDS)
        self._last_sweep = now


def _touch_heartbeat(file: Path, is_ready: bool) -> None:
    with suppress(OSError):
        file.touch()
        # Written only when it changes, so that a probe never meets it half-written.
        if bool(file.stat().st_size) != is_ready:
            file.write_text("ready\n" if is_ready else "")
