"""Reads SGLang's rank files, which the `amx` target writes."""

from weighbridge.checkpoint import Checkpoint
from weighbridge.checkpoint.side_files import with_config_from
from weighbridge.formats.layouts.amx import sglang_reader
from weighbridge.storage.snapshot import Snapshot


def recognizes(snapshot: Snapshot) -> bool:
    names = [snapshot.named] if snapshot.named else snapshot.files
    return any(map(sglang_reader.RANK_FILE.fullmatch, names))


def read(snapshot: Snapshot, config_from: Snapshot | None, stored_names: bool) -> Checkpoint:
    return with_config_from(sglang_reader.read(snapshot), config_from)
