"""Defines the one interface behind local folders, S3 and the Hub."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import StorageError, TransientError
from weighbridge.storage.read_cache import ReadCache

CHUNK_BYTES = 8 << 20
PRIVATE_FOLDER = ".weighbridge"
"""This folder holds a destination's claim and unfinished files. Loaders do not look there."""

# Small reads of a remote file share blocks, since a request costs about as much as a block does.
_BLOCK_BYTES = 1 << 20


class Entry(NamedTuple):
    name: str
    size: int
    version: str


@dataclass(frozen=True)
class Listing:
    """A listing covers one level of a folder. Its names are sorted, and relative to the root."""

    files: list[Entry]
    folders: list[str]


class File(ABC):
    """A file is pinned to one version. Reading is thread-safe, and fails if it has changed."""

    remote = False

    def __init__(self, uri: str, entry: Entry) -> None:
        self.uri = uri
        self.entry = entry
        self.name, self.size, self.version = entry

    @abstractmethod
    def _read(self, start: int, stop: int) -> bytes: ...

    def read(self, start: int, stop: int) -> bytes:
        """Returns exactly the bytes from `start` up to `stop`."""
        if not 0 <= start <= stop <= self.size:
            raise ValueError(f"bytes {start} to {stop} lie outside {self.uri}")
        data = self._read(start, stop) if stop > start else b""
        if len(data) != stop - start:
            raise self._changed()
        return data

    def read_data(self, start: int, stop: int) -> bytes:
        """Reads tensor data, whose reader will soon want the bytes around these too."""
        return self.read(start, stop)

    def read_all(self) -> bytes:
        return self.read(0, self.size)

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        stop = self.size if stop is None else stop
        for offset in range(start, stop, CHUNK_BYTES):
            yield self.read(offset, min(offset + CHUNK_BYTES, stop))

    def require_readable(self) -> None:
        """Raises what a later read would, as far as one byte can tell."""
        self.read(0, min(self.size, 1))

    def flush(self) -> None:  # noqa: B027
        """Returns once the file would survive a power cut. A committed object already would."""

    def _changed(self) -> StorageError:
        return StorageError(
            ErrorCode.FILE_CHANGED,
            f"{self.uri} changed while the job was reading it; submit the job again once "
            "nothing is writing to it",
        )


class RemoteFile(File):
    """A remote file's tensor data is read through a cache, which it may share with other files."""

    remote = True

    def __init__(self, uri: str, entry: Entry, cache: ReadCache) -> None:
        super().__init__(uri, entry)
        self._cache = cache

    def read_data(self, start: int, stop: int) -> bytes:
        if not self.remote or not 0 <= start < stop <= self.size:
            return self.read(start, stop)
        if stop - start >= _BLOCK_BYTES // 2:
            return self._read_cached(start, stop)
        pieces = []
        for first in range(start - start % _BLOCK_BYTES, stop, _BLOCK_BYTES):
            block = memoryview(self._read_cached(first, min(first + _BLOCK_BYTES, self.size)))
            pieces.append(block[max(start - first, 0) : stop - first])
        return b"".join(pieces)

    def _read_cached(self, start: int, stop: int) -> bytes:
        key = self.uri, self.version, start, stop
        return self._cache.get(key, stop - start, partial(self.read, start, stop))


class MemoryFile(File):
    """This small file is not stored anywhere yet."""

    def __init__(self, name: str, content: bytes) -> None:
        super().__init__(name, Entry(name, len(content), ""))
        self._content = content

    def _read(self, start: int, stop: int) -> bytes:
        return self._content[start:stop]


class Upload(ABC):
    """An upload is written front to back, and stays invisible until its ticket is committed."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type:
            self.abort()

    @abstractmethod
    def write(self, data: bytes | memoryview) -> None: ...

    def flush(self) -> None:  # noqa: B027
        """Returns once what has been written would survive a power cut."""

    @abstractmethod
    def finish(self) -> str:
        """Returns the ticket with which any process can commit the file."""

    @abstractmethod
    def abort(self) -> None: ...


class ReadableFolder(ABC):
    uri: str
    """The URI names this very version of the folder, where its storage has versions."""

    @abstractmethod
    def list(self, subfolder: str = "") -> Listing:
        """Returns an empty listing if there is no such folder."""

    @abstractmethod
    def open(self, entry: Entry) -> File: ...

    @abstractmethod
    def file(self, name: str) -> File | None:
        """Returns the present version of a file, if there is one."""


class Folder(ReadableFolder):
    writer: str | None
    """In a destination, this mark identifies the files that are written through this object."""

    @abstractmethod
    def put(self, name: str, data: bytes) -> None:
        """Writes or replaces a small file, atomically."""

    @abstractmethod
    def create(self, name: str, data: bytes) -> bool:
        """Writes a small file, atomically, unless the name is taken."""

    @abstractmethod
    def upload(self, name: str, size: int) -> Upload: ...

    @abstractmethod
    def commit(self, name: str, ticket: str) -> None:
        """Makes an upload visible. It may be repeated, and neither flushes nor replaces.

        It raises `UploadGoneError` if the file must be uploaded anew.
        """

    @abstractmethod
    def abort_uploads(self, names: set[str]) -> None:
        """Drops the unfinished uploads that killed or superseded attempts left of these files."""

    @abstractmethod
    def move(self, name: str, new_name: str, on_progress: Callable[[int], None]) -> None:
        """Renames a file. It may be repeated, and never replaces another file."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Deletes a file, if it is there."""

    def purge(self, name: str) -> None:
        """Deletes a file that was written once, so that no old version of it takes up room."""
        self.delete(name)

    @abstractmethod
    def is_marked(self, name: str, writers: Collection[str]) -> bool:
        """Returns whether the file is there just as one of `writers` wrote it."""

    @abstractmethod
    def probe(self) -> None:
        """Raises unless the folder can be listed and written."""

    def require_writable(self) -> None:
        """Raises if it is plain, without a write, that none could succeed."""

    def check_permissions(self, name: str, moves: bool) -> None:
        """Tries under `name` whatever a job does that a plain write does not prove possible."""

    def flush(self) -> None:
        """Returns once the names of its files would survive a power cut."""

    def remove_all(self, subfolder: str = "") -> None:
        listing = self.list(subfolder)
        for name in listing.folders:
            self.remove_all(name)
        for entry in listing.files:
            self.delete(entry.name)


class UploadGoneError(TransientError):
    """An unfinished upload was dropped, as by a lifecycle rule or a conflict with another write."""


def upload_gone(uri: str) -> UploadGoneError:
    message = f"the store dropped the unfinished upload of {uri}, so it must be written again"
    return UploadGoneError(ErrorCode.STORAGE_UNAVAILABLE, message)


def taken(uri: str) -> StorageError:
    return StorageError(
        ErrorCode.DESTINATION_NOT_EMPTY,
        f"{uri} was written by someone else during the job, and is left as it is; move it away "
        "and retry, or choose a destination of its own",
    )
