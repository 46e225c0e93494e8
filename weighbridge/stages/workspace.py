"""Carries a unit's large results to later stages, through the job's workspace."""

import json
import secrets
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import StorageError
from weighbridge.stages.protocol import JobContext, UnitResult
from weighbridge.storage.files import File
from weighbridge.storage.locations import is_local, open_folder
from weighbridge.storage.parallel import Pool

_MAX_INLINE_BYTES = 8000
_FOLDER = "units"


def save(job: JobContext, value: dict[str, Any]) -> UnitResult:
    content = json.dumps(value).encode()
    if len(content) <= _MAX_INLINE_BYTES:
        return {"json": content.decode()}
    return {"stored": put(job, ".json", content)}


def load(job: JobContext, result: UnitResult) -> dict[str, Any]:
    content = result.get("json") or find(job, result["stored"]).read_all()
    return dict(json.loads(content))


def load_all(job: JobContext, results: Iterable[UnitResult]) -> Iterator[dict[str, Any]]:
    """Yields the values in order. Several are fetched at once, as a large model has hundreds."""
    if is_local(job.workspace):
        yield from map(partial(load, job), results)
        return
    with Pool(remote=True) as pool:
        yield from pool.map(partial(load, job), results)


def put(job: JobContext, suffix: str, content: bytes) -> str:
    """Writes a file, and returns its name."""
    # The name is this attempt's own, so that no other attempt can replace a committed result.
    name = f"{_FOLDER}/{secrets.token_hex(12)}{suffix}"
    open_folder(job.workspace).put(name, content)
    return name


def find(job: JobContext, name: str) -> File:
    file = open_folder(job.workspace).file(name)
    if file is None:
        raise StorageError(
            ErrorCode.NOT_FOUND,
            f"{job.workspace}/{name} is gone; every worker must reach the same WEIGHBRIDGE_STORE",
        )
    return file
