"""The subprocess in which units run, seen from its parent. They exchange lines of JSON.

A subprocess contains crashes, can be stopped at any point, and gives back all its memory.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

from weighbridge_workers import unit_main

UNIT_FUNCTION = "weighbridge_workers.units:run_unit"
_STDIN, _STDOUT, _STDERR = range(3)
_SEND_SECONDS = 10
_EXIT_SECONDS = 2


class ProcessDiedError(Exception):
    pass


class _Fork:
    """A forked child, with as much of `Popen` as is used here."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> int:
        return self._reap(0) or 0

    def _reap(self, options: int) -> int | None:
        if self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, options)
            except ChildProcessError:  # Whoever started us ignores SIGCHLD, so no status is kept.
                pid, status = self.pid, 0
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode


class UnitProcess:
    def __init__(self, function: str = UNIT_FUNCTION) -> None:
        self._function = function
        self._child: tuple[subprocess.Popen[bytes] | _Fork, socket.socket] | None = None
        self._received = bytearray()

    @property
    def pid(self) -> int | None:
        return self._child[0].pid if self._child else None

    def start(self) -> socket.socket:
        """Starts a subprocess unless one is alive."""
        if self._child and self._child[0].poll() is None:
            return self._child[1]
        self.stop()
        ours, theirs = socket.socketpair()
        # -P keeps the working folder, which may be a stranger's checkpoint, off the import path.
        command = [sys.executable, "-P", "-m", "weighbridge_workers.unit_main"]
        with theirs:
            process = subprocess.Popen(
                [*command, self._function, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # A library's prints must not land in the parent's `--json`.
                start_new_session=True,  # Ctrl-C is the parent's to act on.
            )
        self._child = process, ours
        return ours

    def fork(self) -> None:
        """Starts the first subprocess as a copy of this one, which spares it the same imports.

        The caller must hold no file, lock or signal handler that the copy should not have.
        """
        # Threads do not survive a fork, numpy starts its own, and macOS's libraries may have.
        if sys.platform != "linux" or threading.active_count() > 1 or "numpy" in sys.modules:
            self.start()
            return
        ours, theirs = socket.socketpair()
        sys.stdout.flush()
        if pid := os.fork():
            theirs.close()
            self._child = _Fork(pid), ours
            return
        try:
            os.setsid()
            ours.close()
            os.dup2(os.open(os.devnull, os.O_RDONLY), _STDIN)
            os.dup2(_STDERR, _STDOUT)
            unit_main.serve(self._function, theirs)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)  # It must never return into the parent's code.

    def send(self, order: dict[str, Any]) -> None:
        try:
            channel = self.start()
            channel.settimeout(_SEND_SECONDS)
            channel.sendall(json.dumps(order).encode() + b"\n")
        except OSError as error:
            self.stop()
            raise ProcessDiedError(f"its process did not start: {error}") from error

    def extend(self, deadline: float) -> None:
        """Puts off the order's `deadline`. A subprocess that does not listen goes without."""
        if self._child:
            with suppress(OSError):
                self._child[1].settimeout(0)
                self._child[1].send(b"%f\n" % deadline)

    def receive(self, seconds: float) -> dict[str, Any] | None:
        """The next message, or None if there is none in time."""
        if self._child is None:
            raise ProcessDiedError("its process was stopped")
        process, channel = self._child
        channel.settimeout(seconds)
        while b"\n" not in self._received:
            try:
                data = channel.recv(1 << 16)
            except (TimeoutError, BlockingIOError):
                return None
            except ConnectionError:
                data = b""
            if not data:
                # The channel closes just before the exit status is known.
                deadline = time.monotonic() + _EXIT_SECONDS
                while process.poll() is None and time.monotonic() < deadline:
                    time.sleep(0.005)
                self.stop()
                raise ProcessDiedError(_describe_exit(process.wait()))
            self._received += data
        line, _, self._received = self._received.partition(b"\n")
        message: dict[str, Any] = json.loads(line)
        return message

    def stop(self) -> None:
        if self._child:
            process, channel = self._child
            process.kill()
            process.wait()
            channel.close()
        self._child = None
        self._received.clear()


def _describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "its process was killed (SIGKILL), which often means that memory ran out"
    if status == -signal.SIGALRM:
        return "its lease could not be renewed in time"
    if status < 0:
        return f"its process died of signal {-status} ({signal.strsignal(-status)})"
    return f"its process exited with status {status}"
