"""Each API process has a slot for `abandon` alone, so that a cancel waits for no other job."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from weighbridge.contract.errors import TransientError
from weighbridge.contract.job import StageName
from weighbridge_workers.ledger import Ledger
from weighbridge_workers.records import ABANDON_TAG, UnitName
from weighbridge_workers.roster import new_worker
from weighbridge_workers.stores.protocol import RECORDS_PER_READ
from weighbridge_workers.supervisor import Supervisor, Timing
from weighbridge_workers.unit_process import UnitProcess

_POLL_SECONDS = 1.0
"""A free worker also has this long to take the unit, which spares the API a subprocess."""

_log = logging.getLogger(__name__)


@contextmanager
def abandon_slot(ledger: Ledger, stall_seconds: float) -> Iterator[None]:
    stopping = threading.Event()
    thread = threading.Thread(target=_serve, args=[ledger, stall_seconds, stopping], daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def _serve(ledger: Ledger, stall_seconds: float, stopping: threading.Event) -> None:
    process, timing = UnitProcess(), Timing(_POLL_SECONDS, stall_seconds)
    supervisor = Supervisor(ledger, new_worker([], 1).id, process, stopping, timing)
    while not stopping.wait(_POLL_SECONDS):
        try:
            for unit in _waiting_units(ledger):
                supervisor.run(unit)
        except TransientError:
            pass  # The reaper logs the ledger's outages.
        except Exception:
            _log.exception("abandon is left to the workers")
        process.stop()


def _waiting_units(ledger: Ledger) -> list[UnitName]:
    records = ledger.store.tagged(ABANDON_TAG, None, RECORDS_PER_READ)
    cutoff = ledger.store.now() - _POLL_SECONDS if records else 0
    return [
        UnitName(record.context.id, StageName.ABANDON, number)
        for record in records
        for number, unit in record.units.items()
        if unit.state == "queued" and unit.since <= cutoff
    ]
