"""Rides out a short failure, so that it does not cost a unit one of its attempts."""

import time
from collections.abc import Callable
from typing import TypeVar

from weighbridge.errors import TransientError
from weighbridge.storage.settings import storage_settings

T = TypeVar("T")

_PAUSES_SECONDS = (0, 0.5, 2, 8)


def outage_seconds() -> float:
    """Returns how long a job waits for a server that keeps failing, before it fails itself."""
    return storage_settings().outage_seconds


def with_retries(work: Callable[[], T]) -> T:
    for pause in _PAUSES_SECONDS:
        try:
            return work()
        except TransientError:
            time.sleep(pause)
    return work()
