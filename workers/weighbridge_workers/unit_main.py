"""The program of the subprocess in which units run. `unit_messages` describes its protocol."""

import ctypes
import gc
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
from typing import NoReturn

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import TransientError, WeighbridgeError
from weighbridge.contract.job import StageName
from weighbridge.stages.protocol import MODEL_STAGES, JobContext, OnProgress, Results, UnitResult
from weighbridge_kernels.cpu import release_freed_memory
from weighbridge_workers.unit_messages import (
    BytesDone,
    Failed,
    Finished,
    LoadTorch,
    NewDeadline,
    Order,
    Reply,
    ToParent,
    decode,
    encode,
)

UnitFunction = Callable[[JobContext, str, int, Results, OnProgress], UnitResult]

_PROGRESS_SECONDS = 0.1
_IDLE_SECONDS = 1
_M_TRIM_THRESHOLD = -1
_ACTIVATION_BYTES = 256 << 20
_RECORDING_BYTES = 2000 << 20  # The stage `round` holds the activations of many batches.
_MAX_MESSAGE_CHARACTERS = 4000


class _Parent:
    def __init__(self, channel: socket.socket) -> None:
        self.orders: queue.SimpleQueue[Order | LoadTorch] = queue.SimpleQueue()
        self._channel = channel
        self._deadline_lock = threading.Lock()
        self._has_deadline = False
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: ToParent) -> None:
        self._channel.sendall(encode(message))

    def drop_deadline(self) -> None:
        with self._deadline_lock:
            self._has_deadline = False
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _move_deadline(self, deadline: float) -> None:
        with self._deadline_lock:
            if self._has_deadline:
                signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 1e-6))

    def _listen(self) -> None:
        with suppress(OSError, ValueError):
            for message in map(decode, self._channel.makefile("rb")):
                if isinstance(message, NewDeadline):
                    self._move_deadline(message.deadline)
                elif isinstance(message, Order):
                    if message.deadline is not None:
                        self._has_deadline = True
                        self._move_deadline(message.deadline)
                    self.orders.put(message)
                elif isinstance(message, LoadTorch):
                    self.orders.put(message)
        # The channel closes however the parent dies. Nobody holds a lease for this work any more.
        os._exit(1)


class _ProgressMeter:
    """The meter reports a unit's progress to the parent. Any of the unit's threads may call it."""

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
                self._parent.send(BytesDone(self._done_bytes))

    def close(self) -> None:
        """Ends the reports, as threads of a failed unit may linger into the next one."""
        with self._lock:
            self._next_report = float("inf")


def _run(function: UnitFunction, order: Order, parent: _Parent) -> Reply:
    meter = _ProgressMeter(parent)
    tempfile.tempdir = order.scratch
    try:
        job = JobContext.model_validate(order.job)
        result = function(job, order.stage, order.number, order.results, meter)
        return Finished(result, has_torch="torch" in sys.modules)
    except TransientError as error:
        return Failed(error.code, _storable(error.message), "later", error.retry_after)
    except WeighbridgeError as error:
        return Failed(error.code, _storable(error.message), "never")
    except MemoryError:
        return Failed(ErrorCode.OUT_OF_MEMORY, "memory ran out", "now")
    except Exception as error:
        message = _storable(f"{type(error).__name__}: {error}")
        return Failed(ErrorCode.INTERNAL_ERROR, message, "now", traceback=traceback.format_exc())
    finally:
        meter.close()


def _storable(message: str) -> str:
    # A message may quote a file's name or content, which can be long and need not be Unicode.
    return message[:_MAX_MESSAGE_CHARACTERS].encode(errors="backslashreplace").decode()


def _keep_freed_memory(size: int) -> None:
    """Has glibc keep a block's activations for the next, as fresh pages cost a twentieth more."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_TRIM_THRESHOLD, size)


def _give_back_memory() -> None:
    """Frees what the last units left, also on a GPU. torch and CUDA stay loaded for the next."""
    if torch := sys.modules.get("torch"):
        gc.collect()
        gc.freeze()  # What is left is the libraries', and a search of it takes 0.3 s each time.
        torch.cuda.empty_cache()
    release_freed_memory()


def main(function_name: str, channel: socket.socket) -> NoReturn:
    channel.set_inheritable(False)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    parent = _Parent(channel)
    function = pkgutil.resolve_name(function_name)
    is_tidy = True
    while True:
        try:
            order = parent.orders.get(timeout=None if is_tidy else _IDLE_SECONDS)
        except queue.Empty:
            _give_back_memory()
            is_tidy = True
            continue
        if isinstance(order, LoadTorch):
            # The API's planning processes run this program too, and must stay small.
            from weighbridge.stages.units import load_torch

            with suppress(Exception):  # The unit that needs it will say what is wrong.
                load_torch()
            continue
        if order.stage in MODEL_STAGES:
            _keep_freed_memory(
                _RECORDING_BYTES if order.stage == StageName.ROUND else _ACTIVATION_BYTES
            )
        reply = _run(function, order, parent)
        parent.drop_deadline()
        sys.stdout.flush()
        parent.send(reply)
        is_tidy = False


if __name__ == "__main__":
    main(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
