"""Repeats background work, which an outage or one job's error must not end."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from weighbridge.contract.errors import TransientError, WeighbridgeError

_log = logging.getLogger(__name__)


@contextmanager
def repeating(work: Callable[[], None], pause_seconds: float) -> Iterator[None]:
    stopping = threading.Event()

    def repeat() -> None:
        while not stopping.wait(pause_seconds):
            run_logged(work)

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        stopping.set()


def run_logged(work: Callable[[], None]) -> None:
    try:
        work()
    except WeighbridgeError as error:
        _log.warning("housekeeping must wait: %s", error)
    except Exception:
        _log.exception("housekeeping failed")


@contextmanager
def skipping_on_error(job_id: str) -> Iterator[None]:
    """Logs one job's own error, and lets an outage end the round."""
    try:
        yield
    except TransientError:
        raise
    except (WeighbridgeError, ValidationError) as error:
        _log.warning("housekeeping passed it over: %s", error, extra={"job_id": job_id})
