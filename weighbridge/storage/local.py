"""Reads and writes folders on a local or mounted file system."""

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError, StorageError
from weighbridge.storage.files import (
    PRIVATE_FOLDER,
    Entry,
    File,
    Folder,
    Listing,
    Upload,
    taken,
    upload_gone,
)
from weighbridge.storage.marks import draft_prefix, has_mark, is_private, mark_name, new_draft_name
from weighbridge.storage.writeback import Writeback

_CODES = {
    errno.ENOENT: ErrorCode.NOT_FOUND,
    errno.EACCES: ErrorCode.ACCESS_DENIED,
    errno.EPERM: ErrorCode.ACCESS_DENIED,
    errno.EROFS: ErrorCode.ACCESS_DENIED,
    errno.ENOSPC: ErrorCode.NO_SPACE,
    errno.EFBIG: ErrorCode.NO_SPACE,
    errno.EDQUOT: ErrorCode.NO_SPACE,
}


@contextmanager
def _storage_errors(action: str, path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        code = _CODES.get(error.errno or 0, ErrorCode.STORAGE_ERROR)
        raise StorageError(code, f"cannot {action} {path}: {error.strerror}") from error


def _entry(name: str, status: os.stat_result) -> Entry:
    # Not the inode: mounted object stores number their files anew on each machine.
    return Entry(name, status.st_size, str(status.st_mtime_ns))


def rename_unless_taken(old: Path, new: Path) -> bool:
    new.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(old, new)
    except FileExistsError:
        if not os.path.samestat(old.lstat(), new.lstat()):
            return False
    except OSError:
        # Some file systems have no hard links, and so no rename that refuses to replace.
        if os.path.lexists(new):
            return False
        old.rename(new)
    old.unlink(missing_ok=True)
    return True


def _new_file(path: Path, attempts: int = 8) -> BinaryIO:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("wb")
    except (FileNotFoundError, FileExistsError):
        # Another job may remove the folder while it is empty.
        if attempts == 1:
            raise
        return _new_file(path, attempts - 1)


@contextmanager
def _opened(path: Path | str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path | str) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


class LocalFile(File):
    def _read(self, start: int, stop: int) -> bytes:
        with _storage_errors("read", self.uri), _opened(self.uri) as descriptor:
            data = os.pread(descriptor, stop - start, start)
            if _entry(self.name, os.fstat(descriptor)) != self.entry:
                raise self._changed()
        return data

    def require_readable(self) -> None:
        self._read(0, 1)  # Even an empty file may refuse to be opened.

    def flush(self) -> None:
        with _storage_errors("write", self.uri):
            _sync(self.uri)


class LocalUpload(Upload):
    def __init__(self, path: Path) -> None:
        self._path = path
        with _storage_errors("write", path):
            self._file = _new_file(path)
        self._writeback = Writeback(self._file.fileno())

    def write(self, data: bytes | memoryview) -> None:
        with _storage_errors("write", self._path):
            self._writeback.note(self._file.write(data))

    def flush(self) -> None:
        with _storage_errors("write", self._path):
            self._file.flush()
            os.fsync(self._file.fileno())

    def finish(self) -> str:
        with _storage_errors("write", self._path):
            self._file.close()
        self._writeback.close()
        return self._path.name

    def abort(self) -> None:
        with suppress(OSError):
            self._file.close()
        self._writeback.close()
        self._path.unlink(missing_ok=True)


class LocalFolder(Folder):
    def __init__(self, path: str, writer: str | None = None) -> None:
        self.uri, self.writer = path, writer
        self._root = Path(path)

    def require_writable(self) -> None:
        nearest = next(path for path in (self._root, *self._root.parents) if os.path.lexists(path))
        with _storage_errors("write", self._root):
            if not nearest.is_dir():
                raise NotADirectoryError(errno.ENOTDIR, f"{nearest} is no folder; choose another")
            if not os.access(nearest, os.W_OK | os.X_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    def list(self, subfolder: str = "") -> Listing:
        listing = Listing([], [])
        path = self._root / subfolder
        with _storage_errors("list", path), suppress(FileNotFoundError):
            for child in sorted(path.iterdir()) if path.is_dir() else ():
                name = child.relative_to(self._root).as_posix()
                if child.is_dir():
                    listing.folders.append(name)
                elif file := self.file(name):
                    listing.files.append(file.entry)
        return listing

    def open(self, entry: Entry) -> File:
        return LocalFile(str(self._root / entry.name), entry)

    def file(self, name: str) -> File | None:
        with _storage_errors("read", self._root / name):
            try:
                status = (self._root / name).stat()
            except (FileNotFoundError, NotADirectoryError):
                return None
        return self.open(_entry(name, status)) if stat.S_ISREG(status.st_mode) else None

    def put(self, name: str, data: bytes) -> None:
        with self._draft(name, data) as draft:
            draft.replace(self._inside(name))

    def create(self, name: str, data: bytes) -> bool:
        with self._draft(name, data) as draft:
            return self._place(draft, name)

    @contextmanager
    def _draft(self, name: str, data: bytes) -> Iterator[Path]:
        path = self._inside(name)
        beside = path.with_name(f".{secrets.token_hex(8)}.part")
        draft = self._inside(new_draft_name(name, self.writer, "draft")) if self.writer else beside
        with _storage_errors("write", path):
            try:
                with _new_file(draft) as file:
                    file.write(data)
                _sync(draft)
                yield draft
            finally:
                with suppress(OSError):
                    draft.unlink()

    def _place(self, finished: Path, name: str) -> bool:
        """Marks the file first, so that it never shows without its mark."""
        path = self._inside(name)
        if self.writer and not is_private(name):
            mark = mark_name(_entry(name, finished.stat()), self.writer)
            _new_file(self._inside(mark)).close()
        return rename_unless_taken(finished, path)

    def _inside(self, name: str) -> Path:
        """Returns the path of a file to write or delete, unless a link leads it elsewhere."""
        for folder in Path(name).parents[:-1]:
            if os.path.islink(self._root / folder):  # noqa: PTH114 - pathlib raises on EACCES
                raise RequestError(
                    ErrorCode.NOT_ALLOWED,
                    f"{self._root / folder} is a link, and nothing is written through one; "
                    "remove it, or choose another destination",
                )
        return self._root / name

    def upload(self, name: str, size: int) -> Upload:
        return LocalUpload(self._inside(new_draft_name(name, self.writer, "part")))

    def commit(self, name: str, ticket: str) -> None:
        draft = f"{PRIVATE_FOLDER}/{ticket}"
        if not self.file(draft) and not self.file(name):
            raise upload_gone(str(self._root / name))
        self.move(draft, name, lambda size: None)

    def abort_uploads(self, names: set[str]) -> None:
        prefixes = tuple(map(draft_prefix, names))
        for entry in self.list(PRIVATE_FOLDER).files:
            if entry.name.startswith(prefixes) and entry.name.endswith(".part"):
                self.delete(entry.name)

    def is_marked(self, name: str, writers: Collection[str]) -> bool:
        file = self.file(name)
        return file is not None and has_mark(self, file.entry, writers)

    def move(self, name: str, new_name: str, on_progress: Callable[[int], None]) -> None:
        old, new = self._inside(name), self._inside(new_name)
        with _storage_errors("write", new):
            if new.exists() and not old.exists():
                return
            if not self._place(old, new_name):
                raise taken(str(new))
        self.delete(name)

    def delete(self, name: str) -> None:
        path = self._inside(name)
        with _storage_errors("delete", path):
            path.unlink(missing_ok=True)
        # As in an object store, a subfolder lasts as long as it holds a file.
        with suppress(OSError):
            while (path := path.parent) != self._root:
                path.rmdir()

    def remove_all(self, subfolder: str = "") -> None:
        with _storage_errors("delete", self._root / subfolder), suppress(FileNotFoundError):
            shutil.rmtree(self._root / subfolder)  # It does not follow links.

    def flush(self) -> None:
        with _storage_errors("write", self._root):
            try:
                _sync(self._root)
            except OSError as error:
                # Some mounts cannot flush a folder, and keep its names by other means.
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                    raise

    def probe(self) -> None:
        with self._draft("probe", b""):
            pass
