"""Starts a growing file on its way to the disk, so that flushing it later finds little to do."""

import ctypes
import os
import sys
import threading

_STEP_BYTES = 16 << 20
_SYNC_FILE_RANGE_WRITE = 2


class Writeback:
    """Only a hint. Unlike fsync, it leaves a disk's error for the real flush to report."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._unsent_bytes = 0
        self._thread: threading.Thread | None = None

    def note(self, written_bytes: int) -> None:
        self._unsent_bytes += written_bytes
        is_busy = self._thread is not None and self._thread.is_alive()
        if self._unsent_bytes >= _STEP_BYTES and not is_busy and sys.platform == "linux":
            self._unsent_bytes = 0
            # The call blocks while the disk's queue is full, and may outlast the file's closing.
            own = os.dup(self._descriptor)
            self._thread = threading.Thread(target=_send, args=[own], daemon=True)
            self._thread.start()


def _send(descriptor: int) -> None:
    whole_file = ctypes.c_int64(0), ctypes.c_int64(0)
    ctypes.CDLL(None).sync_file_range(descriptor, *whole_file, _SYNC_FILE_RANGE_WRITE)
    os.close(descriptor)
