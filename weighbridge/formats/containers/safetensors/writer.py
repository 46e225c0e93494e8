"""Lays stored tensors out in safetensors shards, with their index."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from weighbridge.checkpoint import Checkpoint
from weighbridge.checkpoint.json_files import json_bytes
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.families.catalog import is_diffusers
from weighbridge.formats.containers.safetensors.header import header_bytes
from weighbridge.formats.containers.safetensors.shards import INDEX_SUFFIX, SUFFIX
from weighbridge.storage.storable import storable
from weighbridge.writing.blueprint import SmallFiles
from weighbridge.writing.engine import Segment, WeightFile
from weighbridge.writing.stored import PlannedTensor
from weighbridge_kernels.dtypes import Array

DEFAULT_SHARD_BYTES = 1_000_000_000
_USUAL_MAX_SHARDS = 500
_MAX_SHARDS = 2000
_METADATA = {"format": "pt"}

Group = Sequence[PlannedTensor]
"""A group's tensors must share a file."""


def safetensors_file(
    name: str, tensors: Sequence[PlannedTensor], metadata: Mapping[str, str] = _METADATA
) -> WeightFile:
    # Loaders map tensors in place, so each must start at a multiple of its item size. Moving odd
    # sizes to the end does that with no padding, which the format forbids.
    ordered = sorted(tensors, key=lambda tensor: -math.gcd(tensor.size, 8))
    return WeightFile(name, partial(_segments, ordered, metadata))


@storable
def _segments(tensors: Sequence[PlannedTensor], metadata: Mapping[str, str]) -> Iterator[Segment]:
    yield Segment.of(header_bytes(((t.name, t.dtype, t.shape) for t in tensors), metadata))
    yield from (tensor.segment() for tensor in tensors)


def small_safetensors(arrays: Mapping[str, Array]) -> bytes:
    """Returns a whole file's bytes, for arrays of one dtype."""
    header = header_bytes(((n, a.dtype, a.shape) for n, a in arrays.items()), _METADATA)
    return header + b"".join(array.tobytes() for array in arrays.values())


def fill_shards(
    groups: Sequence[Group], max_shard_size: int | None, sizes: Sequence[int] | None = None
) -> list[list[PlannedTensor]]:
    """Fills shards in order. A group that is larger than the limit gets a shard of its own."""
    sizes = sizes or [sum(tensor.size for tensor in group) for group in groups]
    limit = max_shard_size or max(DEFAULT_SHARD_BYTES, sum(sizes) // _USUAL_MAX_SHARDS)
    shards: list[list[PlannedTensor]] = [[]]
    filled = 0
    for group, size in zip(groups, sizes, strict=True):
        if filled and filled + size > limit:
            shards.append([])
            filled = 0
        shards[-1] += group
        filled += size
    if len(shards) > _MAX_SHARDS:
        raise RequestError(
            ErrorCode.LIMIT_EXCEEDED,
            f"target.max_shard_size: this would make {len(shards)} shards, and the limit is "
            f"{_MAX_SHARDS}; raise it or leave it out",
        )
    return shards


def shard_checkpoint(
    source: Checkpoint,
    groups: Sequence[Group],
    max_shard_size: int | None,
    metadata: Callable[[Group], Mapping[str, str]] = lambda shard: _METADATA,
    sizes: Sequence[int] | None = None,
) -> tuple[list[WeightFile], SmallFiles]:
    """Returns the weight files and the index, named as the model's library expects."""
    stem = "diffusion_pytorch_model" if is_diffusers(source) else "model"
    shards = fill_shards(groups, max_shard_size, sizes)
    names = [f"{stem}-{n + 1:05}-of-{len(shards):05}{SUFFIX}" for n in range(len(shards))]
    named = dict(zip(names if len(names) > 1 else [stem + SUFFIX], shards, strict=True))
    files = [safetensors_file(name, shard, metadata(shard)) for name, shard in named.items()]
    contents = {name: [tensor.name for tensor in shard] for name, shard in named.items()}
    index = partial(_index, contents, sum(tensor.size for shard in shards for tensor in shard))
    # Written for a single file too: loaders that glob `*.safetensors` filter by it.
    return files, {stem + SUFFIX + INDEX_SUFFIX: index}


@storable
def _index(contents: Mapping[str, Sequence[str]], total: int, notes: Mapping[str, Any]) -> bytes:
    weight_map = {tensor: file for file, tensors in contents.items() for tensor in tensors}
    return json_bytes({"metadata": {"total_size": total}, "weight_map": weight_map})
