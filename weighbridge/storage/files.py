"""The one interface behind local folders, S3 and the Hub."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import StorageError, TransientError
from weighbridge.storage.read_cache import ReadCache

CHUNK_BYTES = 8 << 20
PRIVATE_FOLDER = ".weighbridge"
"""Inside a destination: its claim and unfinished files. Loaders do not look there."""

# Small reads of a remote file share blocks, since a request costs about as much as a block does.
_BLOCK_BYTES = 1 << 20
_remote_reads = ReadCache()


class Entry(NamedTuple):
    name: str
    size: int
    version: str


@dataclass(frozen=True)
class Listing:
    """One level of a folder. Names are sorted, and relative to the folder's root."""

    files: list[Entry]
    folders: list[str]


class File(ABC):
    """One version of a file. Reading is thread-safe, and fails if the file has changed."""

    remote = False

    def __init__(self, uri: str, entry: Entry) -> None:
        self.uri = uri
        self.entry = entry
        self.name, self.size, self.version = entry

    @abstractmethod
    def _read(self, start: int, stop: int) -> bytes: ...

    def read(self, start: int, stop: int) -> bytes:
        """Exactly the bytes from `start` up to `stop`."""
        if not 0 <= start <= stop <= self.size:
            raise ValueError(f"bytes {start} to {stop} lie outside {self.uri}")
        data = self._read(start, stop) if stop > start else b""
        if len(data) != stop - start:
            raise self._changed()
        return data

    def read_data(self, start: int, stop: int) -> bytes:
        """As `read`, for a reader that will soon want the bytes around these too."""
        if not self.remote or not 0 <= start < stop <= self.size:
            return self.read(start, stop)
        if stop - start >= _BLOCK_BYTES // 2:
            return self.read_cached(start, stop)
        pieces = []
        for first in range(start - start % _BLOCK_BYTES, stop, _BLOCK_BYTES):
            block = memoryview(self.read_cached(first, min(first + _BLOCK_BYTES, self.size)))
            pieces.append(block[max(start - first, 0) : stop - first])
        return b"".join(pieces)

    def read_cached(self, start: int, stop: int) -> bytes:
        """As `read`, but a remote file's server is not asked again for what it has just sent."""
        if not self.remote:
            return self.read(start, stop)
        key = self.uri, self.version, start, stop
        return _remote_reads.get(key, stop - start, partial(self.read, start, stop))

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


class MemoryFile(File):
    """A small file that is not stored anywhere yet."""

    def __init__(self, name: str, content: bytes) -> None:
        super().__init__(name, Entry(name, len(content), ""))
        self._content = content

    def _read(self, start: int, stop: int) -> bytes:
        return self._content[start:stop]


class Upload(ABC):
    """A file written front to back. It stays invisible until its ticket is committed."""

    @abstractmethod
    def write(self, data: bytes | memoryview) -> None: ...

    def flush(self) -> None:  # noqa: B027
        """As `File.flush`, for what has been written."""

    @abstractmethod
    def finish(self) -> str:
        """The ticket with which any process can commit the file."""

    @abstractmethod
    def abort(self) -> None: ...


class ReadableFolder(ABC):
    uri: str
    """Names this very version of the folder, where its storage has versions."""

    @abstractmethod
    def list(self, subfolder: str = "") -> Listing:
        """Empty if there is no such folder."""

    @abstractmethod
    def open(self, entry: Entry) -> File: ...

    @abstractmethod
    def file(self, name: str) -> File | None:
        """The present version of a file, if there is one."""


class Folder(ReadableFolder):
    writer: str | None
    """In a destination, the mark by which the files that this object writes are known again."""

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
        """Drops what killed or outrun attempts left of these files."""

    @abstractmethod
    def move(self, name: str, new_name: str, on_progress: Callable[[int], None]) -> None:
        """It may be repeated, and never replaces a file."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """A missing file is no error."""

    def purge(self, name: str) -> None:
        """Deletes a file that was written once, so that no old version of it takes up room."""
        self.delete(name)

    @abstractmethod
    def is_marked(self, name: str, writers: Collection[str]) -> bool:
        """Returns whether the file is there just as one of `writers` wrote it."""

    @abstractmethod
    def probe(self) -> None:
        """Raises unless the folder can be listed and written."""

    def rehearse(self, name: str, moves: bool) -> None:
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
