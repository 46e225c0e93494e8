"""The subprocess in which units run, seen from inside.

For each order it sends any number of `{"done_bytes": ...}`, then `{"result": ...}` or
`{"error": ..., "retry": ..., "retry_after": ...}`. With `"spent": true` it asks to be replaced.
Temporary files go to the order's `scratch` folder, which the parent clears.

An order may have a `deadline` on the machine's monotonic clock, which a line that holds only a
number puts off. The kernel ends the process then, so not even one that was frozen outlives it.
"""

import json
import os
import pkgutil
import queue
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import TransientError, WeighbridgeError
from weighbridge_workers.tuning import begin_loading, finish_loading, tune_libraries

_PROGRESS_SECONDS = 0.1


class _Parent:
    def __init__(self, channel: socket.socket) -> None:
        self.orders: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._channel = channel
        self._deadline_lock = threading.Lock()
        self._has_deadline = False
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: dict[str, Any]) -> None:
        self._channel.sendall(json.dumps(message).encode() + b"\n")

    def drop_deadline(self) -> None:
        with self._deadline_lock:
            self._has_deadline = False
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _put_off(self, deadline: float) -> None:
        with self._deadline_lock:
            if self._has_deadline:
                signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 1e-6))

    def _listen(self) -> None:
        with suppress(OSError, ValueError):
            for message in map(json.loads, self._channel.makefile("rb")):
                if isinstance(message, dict):
                    self._has_deadline = "deadline" in message
                    self._put_off(message.get("deadline", 0))
                    self.orders.put(message)
                else:
                    self._put_off(message)
        # The channel closes however the parent dies. Nobody holds a lease for this work any more.
        os._exit(1)


class _ProgressMeter:
    """May be called from any of a unit's threads."""

    def __init__(self, parent: _Parent) -> None:
        self._parent = parent
        self._lock = threading.Lock()
        self._done_bytes = 0
        self._next_report = 0.0

    def __call__(self, more_bytes: int) -> None:
        with self._lock:
            self._done_bytes += int(more_bytes)
            if time.monotonic() >= self._next_report:
                self._next_report = time.monotonic() + _PROGRESS_SECONDS
                self._parent.send({"done_bytes": self._done_bytes})

    def close(self) -> None:
        """Threads of a failed unit may linger, and must not report into the next one."""
        with self._lock:
            self._next_report = float("inf")


def _run(function: Callable[..., Any], order: dict[str, Any], parent: _Parent) -> dict[str, Any]:
    from weighbridge.stages.protocol import JobContext

    meter = _ProgressMeter(parent)
    tempfile.tempdir = order.get("scratch")
    try:
        job = JobContext.model_validate(order["job"])
        result = function(job, order["stage"], order["number"], order["results"], meter)
        # Memory that torch has taken, on the host or a GPU, comes back only with the process.
        return {"result": result, "spent": "torch" in sys.modules}
    except TransientError as error:
        return _failure(error.code, error.message, "later") | {"retry_after": error.retry_after}
    except WeighbridgeError as error:
        return _failure(error.code, error.message, "never")
    except MemoryError:
        return _failure(ErrorCode.OUT_OF_MEMORY, "memory ran out", "now")
    except Exception as error:
        failure = _failure(ErrorCode.INTERNAL_ERROR, f"{type(error).__name__}: {error}", "now")
        return failure | {"traceback": traceback.format_exc()}
    finally:
        meter.close()


def _failure(code: str, message: str, retry: str) -> dict[str, Any]:
    # A message may quote a file's name or content, which can be long and need not be Unicode.
    text = message[:4000].encode(errors="backslashreplace").decode()
    # Replacing the process ends any thread that the unit left writing.
    return {"error": {"code": code, "message": text}, "retry": retry, "spent": True}


def serve(function_name: str, channel: socket.socket) -> NoReturn:
    channel.set_inheritable(False)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    begin_loading()
    tune_libraries()
    parent = _Parent(channel)
    function = pkgutil.resolve_name(function_name)
    finish_loading()
    while True:
        reply = _run(function, parent.orders.get(), parent)
        parent.drop_deadline()
        sys.stdout.flush()
        parent.send(reply)


if __name__ == "__main__":
    serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
