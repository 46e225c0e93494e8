"""The parent's handle on the subprocess in which units run.

A subprocess contains crashes, can be stopped at any point, and gives back all its memory. Like
`unit_messages`, this module imports nothing of the library.
"""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import cast

from weighbridge_workers.unit_messages import (
    LoadTorch,
    NewDeadline,
    Order,
    ToParent,
    decode,
    encode,
)

UNIT_FUNCTION = "weighbridge_workers.units:run_unit"
DEFAULT_ENVIRONMENT = {
    # glibc would hand each band's memory back to the kernel, and the next band would fault it in.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
    # Its caches of small blocks would keep torch's freed tensors from being joined and used again.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
    # Idle threads of OpenMP and OpenBLAS would spin, and starve the job in the next slot.
    "GOMP_SPINCOUNT": "10000",
    "OPENBLAS_NUM_THREADS": "1",
    # To look for plugins, pydantic reads the metadata of every installed package.
    "PYDANTIC_DISABLE_PLUGINS": "__all__",
}
"""A unit process gets these variables, unless the operator has set them."""

_STDERR = 2
_SEND_SECONDS = 10
_EXIT_SECONDS = 2


class ProcessDiedError(Exception):
    pass


class UnitProcess:
    def __init__(self, function: str = UNIT_FUNCTION) -> None:
        self._function = function
        self._child: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._received = bytearray()
        self.has_torch = False
        """The subprocess keeps torch loaded, which saves the next model's unit seconds."""

    @property
    def pid(self) -> int | None:
        return self._child[0].pid if self._child else None

    def start(self) -> socket.socket:
        """Starts a subprocess unless one is alive, and returns the channel to it."""
        if self._child and self._child[0].poll() is None:
            return self._child[1]
        self.stop()
        ours, theirs = socket.socketpair()
        # -P keeps the working folder, which may be an untrusted checkpoint, off the import path.
        command = [sys.executable, "-P", "-m", "weighbridge_workers.unit_main"]
        with theirs:
            process = subprocess.Popen(
                [*command, self._function, str(theirs.fileno())],
                env=DEFAULT_ENVIRONMENT | dict(os.environ),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # A library's prints must not land in the parent's `--json`.
                start_new_session=True,  # Only the parent acts on Ctrl-C.
            )
        self._child = process, ours
        return ours

    def send(self, order: Order | LoadTorch) -> None:
        try:
            channel = self.start()
            channel.settimeout(_SEND_SECONDS)
            channel.sendall(encode(order))
        except OSError as error:
            self.stop()
            raise ProcessDiedError(f"its process did not start: {error}") from error

    def move_deadline(self, deadline: float) -> None:
        """Moves the running order's deadline. It never blocks, even if the subprocess is frozen."""
        if self._child:
            _, channel = self._child
            with suppress(OSError):
                channel.settimeout(0)
                channel.send(encode(NewDeadline(deadline)))

    def receive(self, seconds: float) -> ToParent | None:
        """Returns the next message, or None if there is none in time."""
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
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_EXIT_SECONDS)
                self.stop()
                raise ProcessDiedError(_describe_exit(process.wait()))
            self._received += data
        line, _, self._received = self._received.partition(b"\n")
        return cast(ToParent, decode(line))

    def stop(self) -> None:
        if self._child:
            process, channel = self._child
            process.kill()
            process.wait()
            channel.close()
        self._child, self.has_torch = None, False
        self._received.clear()


def _describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "its process was killed (SIGKILL), which often means that memory ran out"
    if status == -signal.SIGALRM:
        return "its lease could not be renewed in time"
    if status < 0:
        return f"its process died of signal {-status} ({signal.strsignal(-status)})"
    return f"its process exited with status {status}"
