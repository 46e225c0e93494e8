"""Keeps what references have computed in the store, so that a model's next job need not run it.

The cache only saves time. An entry that is old or damaged is passed over, and so is any fault.
"""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, NamedTuple

import xxhash
from pydantic import ByteSize, Field

from weighbridge.contract.errors import StorageError, TransientError
from weighbridge.storage.files import Entry, Folder
from weighbridge.storage.locations import absolute, join, open_folder
from weighbridge.storage.settings import EnvironmentSettings

_FOLDER = ".reference-cache"
_NAME = re.compile(r"(\d{10,16})-([\da-f]{64})")
_CHECKSUM_BYTES = 16
# One listing finds an entry, and S3 lists so many in one request.
_MAX_ENTRIES = 1000

_log = logging.getLogger(__name__)


class CacheSettings(EnvironmentSettings):
    store: str | None = None
    cache_size: Annotated[ByteSize, Field(ge=0)] = ByteSize(4_000_000_000)
    cache_days: Annotated[float, Field(gt=0, lt=1e6)] = 7


def cache_in(store: str) -> str:
    return join(store, _FOLDER)


def named_cache() -> str | None:
    """Returns the cache in the store that the environment names, if it names one."""
    store = CacheSettings.read().store
    return cache_in(absolute(store)) if store else None


class _Stored(NamedTuple):
    written_at: float
    key: str
    entry: Entry


class ReferenceCache:
    """An entry's name holds its time and its key, and its first bytes are a checksum."""

    def __init__(self, location: str) -> None:
        self._location, self._settings = location, CacheSettings.read()

    @property
    def is_on(self) -> bool:
        return self._settings.cache_size > 0

    def get(self, key: str) -> bytes | None:
        with self._folder() as folder:
            for stored in self._listing(folder):
                if stored.key == key and self._is_fresh(stored):
                    if content := without_checksum(key, folder.open(stored.entry).read_all()):
                        return content
                    _log.warning("%s/%s is damaged", self._location, stored.entry.name)
                    folder.purge(stored.entry.name)
        return None

    def put(self, key: str, content: bytes) -> None:
        if _CHECKSUM_BYTES + len(content) <= self._settings.cache_size:
            with self._folder() as folder:
                folder.put(f"{int(time.time() * 1000)}-{key}", with_checksum(key, content))
        self.prune()

    def prune(self) -> None:
        """Deletes the entries that have expired, and then the oldest until the rest fit."""
        room, keys = int(self._settings.cache_size), set[str]()
        with self._folder() as folder:
            for stored in self._listing(folder):
                if stored.key not in keys and self._is_fresh(stored):
                    room -= stored.entry.size
                    keys.add(stored.key)
                    if room >= 0 and len(keys) < _MAX_ENTRIES:
                        continue
                folder.purge(stored.entry.name)

    def _is_fresh(self, stored: _Stored) -> bool:
        return abs(time.time() - stored.written_at) < self._settings.cache_days * 86400

    def _listing(self, folder: Folder) -> list[_Stored]:
        """Returns the newest entry first."""
        named = ((_NAME.fullmatch(entry.name), entry) for entry in folder.list().files)
        return sorted((_Stored(int(m[1]) / 1000, m[2], e) for m, e in named if m), reverse=True)

    @contextmanager
    def _folder(self) -> Iterator[Folder]:
        folder = open_folder(self._location)
        try:
            yield folder
        except (StorageError, TransientError) as error:
            _log.warning("the reference cache is passed over: %s", error)


def with_checksum(key: str, content: bytes) -> bytes:
    return _checksum(key, content) + content


def without_checksum(key: str, stored: bytes) -> bytes | None:
    """Returns None unless these are the very bytes that were stored under the key."""
    content = stored[_CHECKSUM_BYTES:]
    return content if stored[:_CHECKSUM_BYTES] == _checksum(key, content) else None


def _checksum(key: str, content: bytes) -> bytes:
    checksum = xxhash.xxh3_128(key.encode())
    checksum.update(content)
    return checksum.digest()
