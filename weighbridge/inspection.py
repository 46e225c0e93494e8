"""What a checkpoint holds, from its headers. It describes even one that cannot be converted."""

import math
from collections.abc import Iterable
from importlib import import_module

from weighbridge.checkpoint import Checkpoint
from weighbridge.errors import CheckpointError
from weighbridge.formats.registry import is_gguf, read_checkpoint
from weighbridge.formats.safetensors import reader as safetensors
from weighbridge.formats.safetensors.shards import read_shards
from weighbridge.formats.side_files import read_config
from weighbridge.report import Document
from weighbridge.storage.snapshot import Snapshot


class InspectedTensor(Document):
    name: str
    shape: tuple[int, ...]
    type: str
    bytes: int | None
    """Null where the type is unknown."""


class TypeShare(Document):
    type: str
    tensors: int
    parameters: int
    bytes: int


class Inspection(Document):
    source: str
    format: str
    family: str | None
    parameters: int
    bytes: int
    types: list[TypeShare]
    """The largest first."""

    tensors: list[InspectedTensor]
    """A GGUF's are under its own names."""

    metadata: dict[str, str | int | float | bool]
    """A GGUF's keys. A list is given by its length."""

    obstacle: str | None
    """Why it cannot be converted as a model, where its headers show that."""


def inspect_checkpoint(snapshot: Snapshot) -> Inspection:
    if is_gguf(snapshot):
        found: Inspection = import_module("weighbridge.formats.gguf.inspection").inspect(snapshot)
        return found
    obstacle = None
    try:
        checkpoint = read_checkpoint(snapshot)
    except CheckpointError as error:
        if not safetensors.recognizes(snapshot):
            raise
        obstacle = error.message
        stored, _ = read_shards(snapshot)
        checkpoint = Checkpoint(snapshot.uri, "safetensors", read_config(snapshot), stored, {})
    family = checkpoint.setting("model_type") or checkpoint.setting("_class_name")
    tensors = (
        InspectedTensor(name=name, shape=t.shape, type=t.encoding.name, bytes=t.stored_bytes)
        for name, t in checkpoint.tensors.items()
    )
    return summarize(snapshot, checkpoint.format, family and str(family), tensors, {}, obstacle)


def summarize(
    snapshot: Snapshot,
    format: str,
    family: str | None,
    found: Iterable[InspectedTensor],
    metadata: dict[str, str | int | float | bool],
    obstacle: str | None,
) -> Inspection:
    tensors = list(found)
    by_type: dict[str, list[InspectedTensor]] = {}
    for tensor in tensors:
        by_type.setdefault(tensor.type, []).append(tensor)
    shares = [
        TypeShare(
            type=name,
            tensors=len(group),
            parameters=sum(math.prod(tensor.shape) for tensor in group),
            bytes=sum(tensor.bytes or 0 for tensor in group),
        )
        for name, group in by_type.items()
    ]
    return Inspection(
        source=snapshot.uri,
        format=format,
        family=family or None,
        parameters=sum(share.parameters for share in shares),
        bytes=sum(share.bytes for share in shares),
        types=sorted(shares, key=lambda share: -share.bytes),
        tensors=tensors,
        metadata=metadata,
        obstacle=obstacle,
    )
