"""Copies a job's output as it was published: checked, never over another file, the config last."""

import hashlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import httpx2

from weighbridge.client.connection import Connection, job_route
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import StorageError
from weighbridge.contract.job import Output, OutputFile
from weighbridge.storage.local import rename_unless_taken

_CHUNK_BYTES = 1 << 20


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

        def receive(file: OutputFile, path: Path, before: int, reply: httpx2.Response) -> None:
            _save(reply, file, path, lambda size: on_progress(before + size, total))

        for file, path in missing:
            route = job_route(job_id, "files", file.name)
            connection.stream(partial(receive, file, path, done), "GET", route)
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


def _save(
    reply: httpx2.Response, file: OutputFile, path: Path, on_size: Callable[[int], None]
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished, digest = path.with_name(f".{path.name}.part"), hashlib.sha256()
    try:
        with unfinished.open("wb") as stored:
            for chunk in reply.iter_bytes(_CHUNK_BYTES):
                digest.update(chunk)
                stored.write(chunk)
                on_size(stored.tell())
        if digest.hexdigest() != file.sha256:
            message = f"{file.name} is not what the job published; it has changed in the store"
            raise StorageError(ErrorCode.DAMAGED_IN_STORAGE, message)
        if not rename_unless_taken(unfinished, path):
            _is_downloaded(file, path)  # It raises, unless another download brought the same file.
    finally:
        unfinished.unlink(missing_ok=True)
