"""Starts a growing file on its way to the disk, so that flushing it later finds little to do."""

import ctypes
import os
import sys
import threading

_STEP_BYTES = 8 << 20
_SYNC_FILE_RANGE_WRITE = 2


class Writeback:
    """A writeback only hints, on Linux alone. Unlike fsync, it leaves errors to the flush."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._unsent_bytes = 0
        self._wanted = threading.Event()
        self._has_thread = self._is_closed = False

    def note(self, written_bytes: int) -> None:
        self._unsent_bytes += written_bytes
        if self._unsent_bytes < _STEP_BYTES or sys.platform != "linux":
            return
        self._unsent_bytes = 0
        self._wanted.set()
        if not self._has_thread:
            self._has_thread = True
            own_descriptor = os.dup(self._descriptor)
            threading.Thread(target=self._send, args=[own_descriptor], daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        self._wanted.set()

    def _send(self, descriptor: int) -> None:
        """Sends the hints. Each blocks while the disk's queue is full, even after the writing."""
        library, whole_file = ctypes.CDLL(None), (ctypes.c_int64(0), ctypes.c_int64(0))
        is_last = False
        while not is_last:
            self._wanted.wait()
            self._wanted.clear()
            is_last = self._is_closed
            library.sync_file_range(descriptor, *whole_file, _SYNC_FILE_RANGE_WRITE)
        os.close(descriptor)
