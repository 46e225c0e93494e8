"""Keeps the latest reads of remote files, for neighbouring small tensors and a second pass."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future

# Holds the gate and up projections of an expert, which are searched for their largest value first.
_MAX_BYTES = 72 << 20


class ReadCache:
    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self._room = max_bytes
        self._lock = threading.Lock()
        self._reads: OrderedDict[Hashable, tuple[int, Future[bytes]]] = OrderedDict()

    def get(self, key: Hashable, size: int, fetch: Callable[[], bytes]) -> bytes:
        """Returns the bytes. Threads that want the same ones at once share one request."""
        with self._lock:
            is_new = key not in self._reads
            _, read = self._reads.setdefault(key, (size, Future()))
            self._reads.move_to_end(key)
            self._room -= size if is_new else 0
            while self._room < 0:
                self._drop(next(iter(self._reads)))
        if is_new:
            try:
                read.set_result(fetch())
            except BaseException as error:
                with self._lock:
                    self._drop(key)
                read.set_exception(error)
        return read.result()

    def close(self) -> None:
        """Frees the memory now, as the files that refer to this cache may be collected late."""
        with self._lock:
            for key in list(self._reads):
                self._drop(key)

    def _drop(self, key: Hashable) -> None:
        if key in self._reads:
            self._room += self._reads.pop(key)[0]
