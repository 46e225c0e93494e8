"""The subprocess in which units run, seen from its parent. They exchange lines of JSON.

A subprocess contains crashes, can be stopped at any point, and gives back all its memory. This
module imports little, so that a command can start the subprocess before its own slow imports.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

UNIT_FUNCTION = "weighbridge.stages.units:run_unit"
_STDERR = 2
_SEND_SECONDS = 10
# By default glibc hands each band's memory back to the kernel, and the next band faults it in anew.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
}
# OpenMP's threads otherwise spin for long while they wait, and starve the job in the next slot.
_SHARE_CORES = {"GOMP_SPINCOUNT": "10000", "OPENBLAS_NUM_THREADS": "1"}


class ProcessDiedError(Exception):
    pass


class UnitProcess:
    def __init__(self, function: str = UNIT_FUNCTION) -> None:
        self._function = function
        self._child: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._received = bytearray()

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
                env=_KEEP_FREED_MEMORY | _SHARE_CORES | dict(os.environ),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # A library's prints must not land in the parent's `--json`.
                start_new_session=True,  # Ctrl-C is the parent's to act on.
            )
        self._child = process, ours
        return ours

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
            except TimeoutError:
                return None
            except ConnectionError:
                data = b""
            if not data:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(2)  # The channel closes just before the exit status is known.
                self.stop()
                raise ProcessDiedError(_describe_exit(process.returncode))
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
