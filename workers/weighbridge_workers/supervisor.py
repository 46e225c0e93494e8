"""Takes one unit from claim to commit. Local slots and Celery workers both use it."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, Protocol

from tenacity import Retrying, retry_if_exception_type, wait_fixed

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import TransientError
from weighbridge.contract.job import Failure
from weighbridge.contract.versions import NewerFormatError
from weighbridge.stages.protocol import EXCLUSIVE_STAGES
from weighbridge_workers import transitions
from weighbridge_workers.ledger import Claim, Ledger
from weighbridge_workers.records import UnitName
from weighbridge_workers.scratch import scratch_folder
from weighbridge_workers.stores.protocol import T, UnknownJobError
from weighbridge_workers.unit_process import ProcessDiedError, UnitProcess

STALL_SECONDS = 1800.0
_LISTEN_SECONDS = 0.1
_OUTAGE_PAUSE_SECONDS = 0.5

_log = logging.getLogger(__name__)


class Flag(Protocol):
    def is_set(self) -> bool: ...


class Pace(NamedTuple):
    heartbeat_seconds: float
    stall_seconds: float
    """How long a unit may go without reporting progress."""


def _about(unit: UnitName) -> dict[str, Any]:
    return {"job_id": unit.job_id, "stage": unit.stage, "unit": unit.number}


def _lease_from_now() -> float:
    """Taken before the ledger is asked, so it ends no later than the ledger's."""
    return time.monotonic() + transitions.LEASE_SECONDS


def _failure(code: str, message: str) -> dict[str, Any]:
    return {"error": {"code": code, "message": message}, "retry": "now", "spent": True}


class Supervisor:
    def __init__(
        self, ledger: Ledger, worker_id: str, process: UnitProcess, stopping: Flag, pace: Pace
    ) -> None:
        self._ledger = ledger
        self._worker_id = worker_id
        self._process = process
        self._stopping = stopping
        self._pace = pace

    def run(self, unit: UnitName) -> None:
        """Does nothing if the unit is taken or done. Once `stopping` is set, hands it back."""
        try:
            lease_end, claim = self._through_outages(
                lambda: (_lease_from_now(), self._ledger.claim(unit, self._worker_id))
            )
            if claim:
                with ExitStack() as stack:
                    scratch = None
                    with suppress(TransientError, OSError):  # Most units write no temporary file.
                        scratch = stack.enter_context(scratch_folder())
                    reply = self._attempt(claim, lease_end, scratch)
                self._through_outages(lambda: self._settle(claim, reply))
        except (TransientError, UnknownJobError, NewerFormatError) as error:
            _log.warning("left %s[%d]: %s", *unit[1:], error, extra=_about(unit))

    def _attempt(
        self, claim: Claim, lease_end: float, scratch: str | None
    ) -> dict[str, Any] | None:
        unit = claim.unit
        _log.info("started %s[%d], attempt %d", *unit[1:], claim.attempt, extra=_about(unit))
        try:
            self._order(claim, lease_end, scratch)
            reply = self._watch(claim)
        except ProcessDiedError as error:
            reply = _failure(ErrorCode.UNIT_CRASHED, str(error))
        except BaseException as error:
            self._process.stop()
            if not isinstance(error, Exception):
                self._ledger.hand_back(claim)  # A signal reached this process itself.
            raise
        if reply is None or reply.get("spent"):
            self._process.stop()
        return reply

    def _order(self, claim: Claim, lease_end: float, scratch: str | None) -> None:
        order = {
            "job": claim.context.model_dump(mode="json"),
            "stage": claim.unit.stage,
            "number": claim.unit.number,
            "scratch": scratch,
            "results": self._through_outages(lambda: self._ledger.earlier_results(claim.unit)),
        }
        # A token keeps a late unit from committing, but not from touching the destination.
        fenced = claim.unit.stage in EXCLUSIVE_STAGES
        self._process.send(order | ({"deadline": lease_end} if fenced else {}))

    def _watch(self, claim: Claim) -> dict[str, Any] | None:
        """The unit's last message, or None if it must be stopped."""
        done_bytes = 0
        last_heartbeat = last_progress = time.monotonic()
        while not self._stopping.is_set():
            if message := self._process.receive(_LISTEN_SECONDS):
                if "done_bytes" not in message:
                    return message
                done_bytes, last_progress = message["done_bytes"], time.monotonic()
            if time.monotonic() - last_progress > self._pace.stall_seconds:
                return _failure(
                    ErrorCode.UNIT_STALLED,
                    f"it made no progress for {self._pace.stall_seconds:g} s; if it is only slow, "
                    "raise WEIGHBRIDGE_STALL_SECONDS",
                )
            if time.monotonic() - last_heartbeat >= self._pace.heartbeat_seconds:
                if not self._may_continue(claim, done_bytes):
                    break
                last_heartbeat = time.monotonic()
        return None

    def _may_continue(self, claim: Claim, done_bytes: int) -> bool:
        lease_end = _lease_from_now()
        try:
            renewed = self._ledger.renew(claim, done_bytes)
        except TransientError as error:
            _log.warning("runs on unrenewed: %s", error, extra=_about(claim.unit))
            return True
        if renewed:
            self._process.extend(lease_end)
        return renewed

    def _settle(self, claim: Claim, reply: dict[str, Any] | None) -> None:
        name, about = f"{claim.unit.stage}[{claim.unit.number}]", _about(claim.unit)
        if reply is None:
            self._ledger.hand_back(claim)
            _log.info("stopped %s", name, extra=about)
        elif "error" in reply:
            error = Failure.model_validate(reply["error"])
            self._ledger.fail(claim, error, reply["retry"], reply.get("retry_after"))
            about |= {"code": error.code, "traceback": reply.get("traceback")}
            level = logging.ERROR if "traceback" in reply else logging.WARNING
            _log.log(level, "%s failed: %s", name, error.message, extra=about)
        elif self._ledger.commit(claim, reply["result"]):
            _log.info("finished %s", name, extra=about)
        else:
            _log.warning("%s finished after its lease was lost", name, extra=about)

    def _through_outages(self, call: Callable[[], T]) -> T:
        return Retrying(
            retry=retry_if_exception_type(TransientError),
            wait=wait_fixed(_OUTAGE_PAUSE_SECONDS),
            stop=lambda _: self._stopping.is_set(),
            reraise=True,
        )(call)
