"""Takes one unit from claim to commit. Local slots and Celery workers both use it."""

import logging
import time
from collections.abc import Callable
from typing import Any, Protocol

from weighbridge.errors import TransientError
from weighbridge.job import Failure
from weighbridge_workers.ledger import Claim, Ledger
from weighbridge_workers.records import UnitName
from weighbridge_workers.stores.protocol import T, UnknownJobError
from weighbridge_workers.unit_process import ProcessDiedError, UnitProcess

_LISTEN_SECONDS = 0.1
_OUTAGE_PAUSE_SECONDS = 0.5

_log = logging.getLogger(__name__)


class Flag(Protocol):
    def is_set(self) -> bool: ...


class Supervisor:
    def __init__(
        self, ledger: Ledger, process: UnitProcess, stopping: Flag, heartbeat_seconds: float
    ) -> None:
        self._ledger = ledger
        self._process = process
        self._stopping = stopping
        self._heartbeat_seconds = heartbeat_seconds

    def run(self, unit: UnitName) -> None:
        """Does nothing if the unit is taken or done. Once `stopping` is set, hands it back."""
        try:
            if claim := self._through_outages(lambda: self._ledger.claim(unit)):
                self._attempt(claim)
        except (TransientError, UnknownJobError) as error:
            _log.warning("job %s: left %s[%d]: %s", *unit, error)

    def _attempt(self, claim: Claim) -> None:
        _log.info("job %s: started %s[%d], attempt %d", *claim.unit, claim.attempt)
        try:
            reply = self._watch(claim)
        except ProcessDiedError as error:
            reply = {"error": {"code": "unit_crashed", "message": str(error)}, "retry": "now"}
        except BaseException as error:
            self._process.stop()
            if not isinstance(error, Exception):
                self._ledger.hand_back(claim)  # A signal reached this process itself.
            raise
        if reply is None or reply.get("spent"):
            self._process.stop()
        self._through_outages(lambda: self._settle(claim, reply))

    def _watch(self, claim: Claim) -> dict[str, Any] | None:
        """The unit's last message, or None if it must be stopped."""
        results = self._through_outages(lambda: self._ledger.earlier_results(claim.unit))
        self._process.send(
            {
                "job": claim.context.model_dump(mode="json"),
                "stage": claim.unit.stage,
                "number": claim.unit.number,
                "results": results,
            }
        )
        done_bytes = 0
        heartbeat = time.monotonic() + self._heartbeat_seconds
        while not self._stopping.is_set():
            if message := self._process.receive(_LISTEN_SECONDS):
                if "done_bytes" not in message:
                    return message
                done_bytes = message["done_bytes"]
            if time.monotonic() >= heartbeat:
                if not self._may_continue(claim, done_bytes):
                    break
                heartbeat = time.monotonic() + self._heartbeat_seconds
        return None

    def _may_continue(self, claim: Claim, done_bytes: int) -> bool:
        try:
            return self._ledger.renew(claim, done_bytes)
        except TransientError as error:
            _log.warning("job %s: %s[%d] runs on unrenewed: %s", *claim.unit, error)
            return True

    def _settle(self, claim: Claim, reply: dict[str, Any] | None) -> None:
        if reply is None:
            self._ledger.hand_back(claim)
            _log.info("job %s: stopped %s[%d]", *claim.unit)
        elif "error" in reply:
            error = Failure.model_validate(reply["error"])
            self._ledger.fail(claim, error, reply["retry"])
            _log.warning("job %s: %s[%d] failed: %r", *claim.unit, error.message)
        elif self._ledger.commit(claim, reply["result"]):
            _log.info("job %s: finished %s[%d]", *claim.unit)
        else:
            _log.warning("job %s: %s[%d] finished after its lease was lost", *claim.unit)

    def _through_outages(self, call: Callable[[], T]) -> T:
        while True:
            try:
                return call()
            except TransientError:
                if self._stopping.is_set():
                    raise
                time.sleep(_OUTAGE_PAUSE_SECONDS)
