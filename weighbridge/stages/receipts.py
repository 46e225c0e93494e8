"""Keeps notes of finished shards, with which a retry takes them over from the failed job."""

import json
from typing import Any

from weighbridge.stages.protocol import JobContext
from weighbridge.storage.locations import open_folder
from weighbridge.storage.parallel import map_in_threads


def write(job: JobContext, index: int, receipt: dict[str, Any]) -> None:
    if job.receipts:
        open_folder(job.receipts).put(f"{index}.json", json.dumps(receipt).encode())


def read(job: JobContext, index: int) -> dict[str, Any]:
    file = open_folder(job.receipts).file(f"{index}.json") if job.receipts else None
    return dict(json.loads(file.read_all())) if file else {}


def shard_names(job: JobContext) -> set[str]:
    """Returns the finished shards' names, as they are stored in the destination."""
    if job.receipts is None:
        return set()
    folder = open_folder(job.receipts)
    files = [folder.open(entry) for entry in folder.list().files if entry.name.endswith(".json")]
    return set(map_in_threads(lambda file: json.loads(file.read_all())["name"], files))
