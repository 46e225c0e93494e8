"""Retries transient errors, with growing pauses, or after as long as the server asks.

Storage rides out a short failure by itself. Whoever runs the job waits out a longer one.
"""

import logging
from collections.abc import Callable, Mapping
from typing import TypeVar, cast

from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_exponential_jitter

from weighbridge.contract.errors import TransientError
from weighbridge.storage.settings import StorageSettings

T = TypeVar("T")

_SHORT_SECONDS = 10
_LONGEST_FAILURE_SECONDS = 150
"""Timeouts end a failing attempt sooner, so one that took longer was working for the rest."""

_backoff = wait_exponential_jitter(multiplier=0.1, max=8, jitter=0.1)
_log = logging.getLogger(__name__)


def outage_seconds() -> float:
    """Returns how long a job waits for a server that keeps failing, before it fails itself."""
    return StorageSettings.read().outage_seconds


def with_retries(work: Callable[[], T]) -> T:
    """Repeats one request for a few seconds, so that a brief failure does not fail its unit."""
    return retry(work, lambda error: min(_SHORT_SECONDS, max(outage_seconds(), 1)))


def waiting_out_outages(work: Callable[[], T]) -> T:
    """Repeats work that has no ledger behind it, and logs each wait."""
    seconds = outage_seconds()
    return retry(work, lambda error: seconds, _log_wait)


def retry(
    work: Callable[[], T],
    max_wait: Callable[[TransientError], float],
    on_wait: Callable[[RetryCallState], None] | None = None,
) -> T:
    """Raises the last error once another pause would end over `max_wait` after the first error."""
    return Retrying(
        retry=retry_if_exception_type(TransientError),
        wait=lambda state: max(_backoff(state), _error_of(state).retry_after or 0),
        stop=_WaitLimit(max_wait),
        before_sleep=on_wait,
        reraise=True,
    )(work)


def asked_wait(headers: Mapping[str, str]) -> float | None:
    """Returns the seconds that a reply's `Retry-After` names, if it does."""
    text = headers.get("retry-after", "")
    return float(text) if text.isdecimal() else None


class _WaitLimit:
    def __init__(self, seconds: Callable[[TransientError], float]) -> None:
        self._seconds = seconds
        self._spent = 0.0
        self._resumed_at = float("inf")

    def __call__(self, state: RetryCallState) -> bool:
        now = state.seconds_since_start or 0
        attempt_seconds = min(max(now - self._resumed_at, 0), _LONGEST_FAILURE_SECONDS)
        self._spent += attempt_seconds + state.upcoming_sleep
        self._resumed_at = now + state.upcoming_sleep
        return self._spent > self._seconds(_error_of(state))


def _error_of(state: RetryCallState) -> TransientError:
    return cast(TransientError, state.outcome and state.outcome.exception())


def _log_wait(state: RetryCallState) -> None:
    _log.warning("waiting %.1f s to try again: %s", state.upcoming_sleep, _error_of(state))
