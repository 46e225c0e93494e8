"""Says what a checkpoint holds, from its headers, even if it cannot be converted."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from weighbridge.checkpoint import Checkpoint
from weighbridge.checkpoint.side_files import read_config
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.inspection import InspectedTensor, Inspection, TypeShare
from weighbridge.formats.containers.gguf.metadata import short_float
from weighbridge.formats.containers.gguf.shards import read_headers
from weighbridge.formats.containers.safetensors.shards import read_shards
from weighbridge.formats.layouts.llama_cpp.diffusion import diffusion_family
from weighbridge.formats.layouts.llama_cpp.language import language_family
from weighbridge.formats.registry import read_checkpoint, source_of
from weighbridge.formats.sources import gguf, safetensors
from weighbridge.storage.snapshot import Snapshot

_MAX_TEXT = 4096


class _Contents(NamedTuple):
    format: str
    family: str
    tensors: list[InspectedTensor]
    metadata: dict[str, Any]
    obstacle: str | None


def inspect_checkpoint(snapshot: Snapshot) -> Inspection:
    contents = _gguf_contents(snapshot) if source_of(snapshot) is gguf else _contents(snapshot)
    by_type = defaultdict(list)
    for tensor in contents.tensors:
        by_type[tensor.type].append(tensor)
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
        format=contents.format,
        family=contents.family or None,
        parameters=sum(share.parameters for share in shares),
        bytes=sum(share.bytes for share in shares),
        types=sorted(shares, key=lambda share: -share.bytes),
        tensors=contents.tensors,
        metadata={key: _shown(value) for key, value in contents.metadata.items()},
        obstacle=contents.obstacle,
    )


def _contents(snapshot: Snapshot) -> _Contents:
    obstacle = None
    try:
        checkpoint = read_checkpoint(snapshot)
    except CheckpointError as error:
        if not safetensors.recognizes(snapshot):
            raise
        obstacle = error.message
        stored, _ = read_shards(snapshot)
        checkpoint = Checkpoint(snapshot.uri, "safetensors", read_config(snapshot), stored, {})
    family = checkpoint.setting("model_type") or checkpoint.setting("_class_name") or ""
    tensors = [
        InspectedTensor(name=name, shape=t.shape, type=t.encoding.name, bytes=t.stored_bytes)
        for name, t in checkpoint.tensors.items()
    ]
    return _Contents(checkpoint.format, str(family), tensors, {}, obstacle)


def _gguf_contents(snapshot: Snapshot) -> _Contents:
    """An unknown type or family is an obstacle here, and no error."""
    headers = read_headers(snapshot)
    infos = {info.name: info for header in headers for info in header.tensors}
    family = str(_shown(headers[0].metadata.get("general.architecture", "")))
    tensors, obstacle = [], None
    if language := language_family(family, [*infos, *headers[0].metadata]):
        family = language.model_type
    elif diffusion := diffusion_family(infos):
        family = diffusion[0].class_name
    else:
        obstacle = "Its family is not known; `names` set to `stored` gives its tensors as they are."
    for name, info in infos.items():
        if info.type is None or not info.type.is_weight_type:
            obstacle = f"{name} has the ggml type {info.type_id}, which cannot be decoded."
        kind = info.type.name if info.type else f"unknown ({info.type_id})"
        tensors.append(InspectedTensor(name=name, shape=info.shape, type=kind, bytes=info.size))
    return _Contents("gguf", family, tensors, headers[0].metadata, obstacle)


def _shown(value: Any) -> str | int | float | bool:
    if isinstance(value, list | np.ndarray):
        return f"[{len(value)} items]"
    if isinstance(value, str):
        text = value[:_MAX_TEXT].encode(errors="backslashreplace").decode()
        return f"{text}..." if len(value) > _MAX_TEXT else text
    return value if isinstance(value, int) else short_float(value)
