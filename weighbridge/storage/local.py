"""Folders on a local or mounted file system."""

import errno
import hashlib
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from weighbridge.errors import StorageError
from weighbridge.storage.files import PRIVATE_FOLDER, Entry, File, Folder, Listing, Upload, taken
from weighbridge.storage.writeback import Writeback

_CODES = {
    errno.ENOENT: "not_found",
    errno.EACCES: "access_denied",
    errno.EPERM: "access_denied",
    errno.EROFS: "access_denied",
    errno.ENOSPC: "no_space",
    errno.EFBIG: "no_space",
    errno.EDQUOT: "no_space",
}


@contextmanager
def _explained(action: str, path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        code = _CODES.get(error.errno or 0, "storage_error")
        raise StorageError(code, f"cannot {action} {path}: {error.strerror}") from error


def _entry(name: str, status: os.stat_result) -> Entry:
    # Not the inode: mounted object stores number their files anew on each machine.
    return Entry(name, status.st_size, str(status.st_mtime_ns))


def _rename_unless_taken(old: Path, new: Path) -> bool:
    new.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(old, new)
    except FileExistsError:
        if not old.samefile(new):
            return False
    except OSError:
        # Some file systems have no hard links, and so no rename that refuses to replace.
        if new.exists():
            return False
        old.rename(new)
    old.unlink(missing_ok=True)
    return True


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
        with _explained("read", self.uri), _opened(self.uri) as descriptor:
            data = os.pread(descriptor, stop - start, start)
            if _entry(self.name, os.fstat(descriptor)) != self.entry:
                raise self._changed()
        return data

    def flush(self) -> None:
        with _explained("write", self.uri):
            _sync(self.uri)


class LocalUpload(Upload):
    def __init__(self, path: Path) -> None:
        self._path = path
        with _explained("write", path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("xb")
        self._writeback = Writeback(self._file.fileno())

    def write(self, data: bytes | memoryview) -> None:
        with _explained("write", self._path):
            self._writeback.note(self._file.write(data))

    def flush(self) -> None:
        with _explained("write", self._path):
            self._file.flush()
            os.fsync(self._file.fileno())

    def finish(self) -> str:
        with _explained("write", self._path):
            self._file.close()
        self._writeback.close()
        return self._path.name

    def abort(self) -> None:
        with suppress(OSError):
            self._file.close()
        self._writeback.close()
        self._path.unlink(missing_ok=True)


class LocalFolder(Folder):
    def __init__(self, path: str) -> None:
        self.uri = path
        self._root = Path(path)
        self._private = self._root / PRIVATE_FOLDER

    def list(self, subfolder: str = "") -> Listing:
        listing = Listing([], [])
        path = self._root / subfolder
        with _explained("list", path):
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
        with _explained("read", self._root / name):
            try:
                status = (self._root / name).stat()
            except (FileNotFoundError, NotADirectoryError):
                return None
        return self.open(_entry(name, status)) if stat.S_ISREG(status.st_mode) else None

    def put(self, name: str, data: bytes) -> None:
        with self._draft(name, data) as draft:
            draft.replace(self._root / name)

    def create(self, name: str, data: bytes) -> bool:
        with self._draft(name, data) as draft:
            return _rename_unless_taken(draft, self._root / name)

    @contextmanager
    def _draft(self, name: str, data: bytes) -> Iterator[Path]:
        path = self._root / name
        draft = path.with_name(f".{secrets.token_hex(8)}.part")
        with _explained("write", path):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(data)
                _sync(draft)
                yield draft
            finally:
                draft.unlink(missing_ok=True)

    def upload(self, name: str, size: int) -> Upload:
        return LocalUpload(self._private / f"{_upload_key(name)}.{secrets.token_hex(8)}.part")

    def commit(self, name: str, ticket: str) -> None:
        self.move(f"{PRIVATE_FOLDER}/{ticket}", name)

    def abort_uploads(self, names: set[str]) -> None:
        keys = {_upload_key(name) for name in names}
        for path in self._private.glob("*.part"):
            if path.name.partition(".")[0] in keys:
                self.delete(f"{PRIVATE_FOLDER}/{path.name}")

    def move(self, name: str, new_name: str) -> None:
        old, new = self._root / name, self._root / new_name
        with _explained("write", new):
            if new.exists() and not old.exists():
                return
            if not _rename_unless_taken(old, new):
                raise taken(str(new))
        self.delete(name)

    def delete(self, name: str) -> None:
        path = self._root / name
        with _explained("delete", path):
            path.unlink(missing_ok=True)
        # As in an object store, a subfolder lasts as long as it holds a file.
        with suppress(OSError):
            while (path := path.parent) != self._root:
                path.rmdir()

    def remove_all(self, subfolder: str = "") -> None:
        with _explained("delete", self._root / subfolder), suppress(FileNotFoundError):
            shutil.rmtree(self._root / subfolder)  # It does not follow links.

    def flush(self) -> None:
        with _explained("write", self._root):
            try:
                _sync(self._root)
            except OSError as error:
                # Some mounts cannot flush a folder, and keep its names by other means.
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                    raise

    def probe(self) -> None:
        with self._draft("probe", b""):
            pass


def _upload_key(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
