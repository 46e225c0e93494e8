"""Recognizes SGLang's rank files. Every source is shown here, so it imports little until then."""

from weighbridge.checkpoint import Checkpoint
from weighbridge.formats.layouts.amx.rank_files import RANK_FILE
from weighbridge.storage.snapshot import Snapshot


def recognizes(snapshot: Snapshot) -> bool:
    return any(map(RANK_FILE.fullmatch, [snapshot.named] if snapshot.named else snapshot.files))


def read(snapshot: Snapshot) -> Checkpoint:
    from weighbridge.formats.layouts.amx import sglang_reader

    return sglang_reader.read(snapshot)
