"""Recognizes SGLang's rank files. Every source is shown here, so it imports little until then."""

import re

from weighbridge.checkpoint import Checkpoint
from weighbridge.storage.snapshot import Snapshot

RANK_FILE = re.compile(r"model-rank-\d+-part-\d+\.safetensors")


def recognizes(snapshot: Snapshot) -> bool:
    return any(map(RANK_FILE.fullmatch, [snapshot.named] if snapshot.named else snapshot.files))


def read(snapshot: Snapshot) -> Checkpoint:
    from weighbridge.formats.amx import sglang_reader

    return sglang_reader.read(snapshot)
