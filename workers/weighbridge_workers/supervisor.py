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
from weighbridge_workers.ledger import Ledger, UnitClaim
from weighbridge_workers.records import UnitName
from weighbridge_workers.scratch import scratch_folder
from weighbridge_workers.stores.protocol import T, UnknownJobError
from weighbridge_workers.unit_messages import BytesDone, Failed, Finished, Order, Reply
from weighbridge_workers.unit_process import ProcessDiedError, UnitProcess

STALL_SECONDS = 1800.0
_LISTEN_SECONDS = 0.1
_OUTAGE_PAUSE_SECONDS = 0.5

_log = logging.getLogger(__name__)


class StopFlag(Protocol):
    def is_set(self) -> bool: ...


class Timing(NamedTuple):
    heartbeat_seconds: float
    stall_seconds: float
    """A unit may go this long without reporting progress."""


def _log_fields(unit: UnitName) -> dict[str, Any]:
    return {"job_id": unit.job_id, "stage": unit.stage, "unit": unit.number}


def _lease_from_now() -> float:
    """Returns a lease's end. Call it before asking the ledger, whose lease then ends no sooner."""
    return time.monotonic() + transitions.LEASE_SECONDS


def _label(unit: UnitName) -> str:
    return f"{unit.stage}[{unit.number}]"


class Supervisor:
    def __init__(
        self,
        ledger: Ledger,
        worker_id: str,
        process: UnitProcess,
        stopping: StopFlag,
        timing: Timing,
    ) -> None:
        self._ledger = ledger
        self._worker_id = worker_id
        self._process = process
        self._stopping = stopping
        self._timing = timing

    def run(self, unit: UnitName) -> None:
        """Runs the unit, unless it is taken or done. Setting `stopping` hands it back."""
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
                self._through_outages(lambda: self._record_reply(claim, reply))
        except (TransientError, UnknownJobError, NewerFormatError) as error:
            _log.warning("left %s: %s", _label(unit), error, extra=_log_fields(unit))

    def _attempt(self, claim: UnitClaim, lease_end: float, scratch: str | None) -> Reply | None:
        unit = claim.unit
        _log.info("started %s, attempt %d", _label(unit), claim.attempt, extra=_log_fields(unit))
        try:
            self._send_order(claim, lease_end, scratch)
            reply = self._watch(claim)
        except ProcessDiedError as error:
            reply = Failed(ErrorCode.UNIT_CRASHED, str(error), "now")
        except BaseException as error:
            self._process.stop()
            if not isinstance(error, Exception):
                self._ledger.hand_back(claim)  # A signal reached this process itself.
            raise
        # Stopping the process also ends any thread that a failed unit left writing.
        if isinstance(reply, Finished):
            self._process.has_torch = reply.has_torch
        else:
            self._process.stop()
        return reply

    def _send_order(self, claim: UnitClaim, lease_end: float, scratch: str | None) -> None:
        unit = claim.unit
        order = Order(
            job=claim.context.model_dump(mode="json"),
            stage=unit.stage,
            number=unit.number,
            results=self._through_outages(lambda: self._ledger.earlier_results(unit, claim.needs)),
            scratch=scratch,
            # A token keeps a late unit from committing, but not from touching the destination.
            deadline=lease_end if unit.stage in EXCLUSIVE_STAGES else None,
        )
        self._process.send(order)

    def _watch(self, claim: UnitClaim) -> Reply | None:
        """Returns the unit's reply, or None if the unit must be stopped."""
        done_bytes = 0
        last_heartbeat = last_progress = time.monotonic()
        while not self._stopping.is_set():
            message = self._process.receive(_LISTEN_SECONDS)
            if isinstance(message, BytesDone):
                done_bytes, last_progress = message.total, time.monotonic()
            elif message is not None:
                return message
            if time.monotonic() - last_progress > self._timing.stall_seconds:
                return Failed(
                    ErrorCode.UNIT_STALLED,
                    f"it made no progress for {self._timing.stall_seconds:g} s; if it is only "
                    "slow, raise WEIGHBRIDGE_STALL_SECONDS",
                    "now",
                )
            if time.monotonic() - last_heartbeat >= self._timing.heartbeat_seconds:
                if not self._may_continue(claim, done_bytes):
                    break
                last_heartbeat = time.monotonic()
        return None

    def _may_continue(self, claim: UnitClaim, done_bytes: int) -> bool:
        lease_end = _lease_from_now()
        try:
            renewed = self._ledger.renew(claim, done_bytes)
        except TransientError as error:
            _log.warning("runs on unrenewed: %s", error, extra=_log_fields(claim.unit))
            return True
        if renewed:
            self._process.move_deadline(lease_end)
        return renewed

    def _record_reply(self, claim: UnitClaim, reply: Reply | None) -> None:
        name, fields = _label(claim.unit), _log_fields(claim.unit)
        if reply is None:
            self._ledger.hand_back(claim)
            _log.info("stopped %s", name, extra=fields)
        elif isinstance(reply, Failed):
            error = Failure(code=reply.code, message=reply.message)
            self._ledger.fail(claim, error, reply.retry, reply.retry_after)
            fields |= {"code": error.code, "traceback": reply.traceback}
            level = logging.ERROR if reply.traceback else logging.WARNING
            _log.log(level, "%s failed: %s", name, error.message, extra=fields)
        elif self._ledger.commit(claim, reply.result):
            _log.info("finished %s", name, extra=fields)
        else:
            _log.warning("%s finished after its lease was lost", name, extra=fields)

    def _through_outages(self, call: Callable[[], T]) -> T:
        return Retrying(
            retry=retry_if_exception_type(TransientError),
            wait=wait_fixed(_OUTAGE_PAUSE_SECONDS),
            stop=lambda _: self._stopping.is_set(),
            reraise=True,
        )(call)
