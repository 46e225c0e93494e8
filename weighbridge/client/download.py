"""Copies a job's output as it was published: checked, never over another file, the config last."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx2

from weighbridge.client.connection import Connection, job_route
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import StorageError
from weighbridge.contract.job import Output, OutputFile
from weighbridge.storage.local import rename_unless_taken


def download_output(
    connection: Connection,
    job_id: str,
    output: Output,
    folder: Path,
    on_progress: Callable[[int, int], None],
) -> list[Path]:
    files = sorted(output.files, key=lambda file: file.name == "config.json")
    paths = [_path_of(file, folder) for file in files]
    try:
        missing = [pair for pair in zip(files, paths, strict=True) if not _is_downloaded(*pair)]
        done, total = 0, sum(file.size for file, _ in missing)

        def advance(size: int) -> None:
            on_progress(done + size, total)

        for file, path in missing:
            _Download(file, path, advance).finish(connection, job_route(job_id, "files", file.name))
            done += file.size
    except OSError as error:
        message = f"cannot write {error.filename or folder}: {error.strerror}"
        raise StorageError(ErrorCode.CANNOT_WRITE, message) from None
    return paths


def _path_of(file: OutputFile, folder: Path) -> Path:
    name = Path(file.name)
    if name.is_absolute() or ".." in name.parts:
        message = f"the file {file.name!r} would lie outside {folder}"
        raise StorageError(ErrorCode.UNEXPECTED_REPLY, message)
    return folder / name


def _is_downloaded(file: OutputFile, path: Path) -> bool:
    if not os.path.lexists(path):
        return False
    with path.open("rb") as stored:
        if hashlib.file_digest(stored, "sha256").hexdigest() == file.sha256:
            return True
    message = f"{path} exists, and is not this job's; remove it, or choose another folder"
    raise StorageError(ErrorCode.DESTINATION_NOT_EMPTY, message)


class _Download:
    """The bytes gather in a hidden file beside their place, where a later attempt finds them."""

    def __init__(self, file: OutputFile, path: Path, on_size: Callable[[int], None]) -> None:
        self._file, self._path, self._on_size = file, path, on_size
        # With the hash in its name, it is never taken for the start of another job's file.
        self._part = path.with_name(f".{file.sha256[:16]}.part")
        self._start = 0

    def finish(self, connection: Connection, route: str) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        while not connection.stream(self._receive, "GET", route, self._ask_for_the_rest):
            self._part.unlink(missing_ok=True)
            if not self._start:  # Otherwise the kept bytes may have been at fault.
                problem = "is not what the job published; it has changed in the store"
                raise StorageError(ErrorCode.DAMAGED_IN_STORAGE, f"{self._file.name} {problem}")
        with suppress(FileNotFoundError):  # Another download of the same file has moved it.
            if rename_unless_taken(self._part, self._path):
                return
        self._part.unlink(missing_ok=True)
        if not _is_downloaded(self._file, self._path):
            self.finish(connection, route)

    def _ask_for_the_rest(self) -> dict[str, Any]:
        kept = self._part.stat().st_size if self._part.exists() else 0
        self._start = max(min(kept, self._file.size - 1), 0)  # No range may be empty.
        return {"headers": {"Range": f"bytes={self._start}-"} if self._start else {}}

    def _receive(self, reply: httpx2.Response) -> bool:
        """Returns whether the whole file is there, with the right hash."""
        if reply.status_code != httpx2.codes.PARTIAL_CONTENT:  # An older service knows no ranges.
            self._start = 0
        self._part.touch()
        with self._part.open("r+b") as stored:
            stored.seek(self._start)
            for chunk in reply.iter_bytes():
                stored.write(chunk)
                self._on_size(stored.tell())
            stored.truncate()
            stored.seek(0)
            return hashlib.file_digest(stored, "sha256").hexdigest() == self._file.sha256
