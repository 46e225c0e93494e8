"""Finds which safetensors files of a folder are the model, and reads their headers as one."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from weighbridge.checkpoint.checkpoint import limit_tensors
from weighbridge.checkpoint.json_files import read_json_object
from weighbridge.checkpoint.tensor import PlainTensor
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.formats.containers.safetensors.header import read_header
from weighbridge.storage.files import File
from weighbridge.storage.parallel import Pool
from weighbridge.storage.snapshot import Snapshot

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".index.json"
_USUAL_STEMS = ("model", "diffusion_pytorch_model")
_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{1,6})-of-(?P<count>\d{1,6})\.safetensors")


def read_shards(snapshot: Snapshot) -> tuple[dict[str, PlainTensor], list[dict[str, Any]]]:
    """Returns the model's tensors, and each file's metadata."""
    name = _choose(snapshot)
    weight_map = read_index(snapshot, name) if name.endswith(INDEX_SUFFIX) else {}
    names = sorted(set(weight_map.values())) if weight_map else _all_shards(snapshot, name)
    if weight_map:
        _refuse_stale_index(snapshot, name, names)
    files = [shard_file(snapshot, shard, name) for shard in names]
    found, metadata = [], []
    with Pool(files[0].remote) as pool:
        for tensors, of_file in pool.map(read_header, files):
            found += tensors
            metadata.append(of_file)
            limit_tensors(snapshot.uri, len(found))
    return merge_shards(snapshot, found, weight_map), metadata


def _choose(snapshot: Snapshot) -> str:
    """Returns the name of the model's index, or else of one of its files."""
    files = [name for name in snapshot.files if "/" not in name]
    if snapshot.named:
        shard = _SHARD.fullmatch(snapshot.named)
        index = f"{shard['stem']}{SUFFIX}{INDEX_SUFFIX}" if shard else None
        return index if index in files else snapshot.named
    for stem in _USUAL_STEMS:
        single, index = stem + SUFFIX, stem + SUFFIX + INDEX_SUFFIX
        if single in files and index in files:
            shards = set(read_index(snapshot, index).values())
            if single in shards:
                return index
            if shards & set(files):
                raise ambiguous(snapshot, [single, index])
        if single in files or index in files:
            return single if single in files else index
    indexes = [name for name in files if name.endswith(SUFFIX + INDEX_SUFFIX)]
    one_of_each_set = {
        _SHARD.sub(r"\g<stem>/\g<count>", name): name for name in files if name.endswith(SUFFIX)
    }
    choices = indexes or list(one_of_each_set.values())
    if len(choices) > 1:
        raise ambiguous(snapshot, choices)
    return choices[0]


def ambiguous(snapshot: Snapshot, choices: list[str]) -> CheckpointError:
    return CheckpointError(
        ErrorCode.AMBIGUOUS_SOURCE,
        f"{snapshot.uri} holds more than one set of weights; name the file that you mean: "
        + ", ".join(choices[:20]),
    )


def _all_shards(snapshot: Snapshot, name: str) -> list[str]:
    shard = _SHARD.fullmatch(name)
    if not shard:
        return [name]

    def shard_name(number: int) -> str:
        return f"{shard['stem']}-{number:0{len(shard['number'])}}-of-{shard['count']}{SUFFIX}"

    first = 0 if shard_name(0) in snapshot.files else 1
    return sorted({name, *map(shard_name, range(first, first + int(shard["count"])))})


def read_index(snapshot: Snapshot, name: str) -> dict[str, str]:
    """Returns the name of each tensor's file."""
    file = snapshot.files[name]
    index = read_json_object(file)
    weight_map = index.get("weight_map", index)  # some scripts write the bare map
    shards = weight_map.values() if isinstance(weight_map, dict) else ()
    if not shards or not all(type(shard) is str for shard in shards):
        raise CheckpointError(
            ErrorCode.INVALID_INDEX,
            f"{file.uri} needs a `weight_map` from tensor names to file names",
        )
    plain = {shard: shard.removeprefix("./") for shard in set(shards)}
    for shard in plain:
        if shard.startswith("/") or ".." in shard.split("/") or "://" in shard:
            raise CheckpointError(
                ErrorCode.INVALID_INDEX,
                f"{file.uri} names {shard!r}, which is outside its folder; put every shard "
                "beside the index",
            )
    return {tensor: plain[shard] for tensor, shard in weight_map.items()}


def _refuse_stale_index(snapshot: Snapshot, index: str, shards: Collection[str]) -> None:
    """An index is stale if none of its shards is there, and a whole set of others is."""
    if any(shard in snapshot.files for shard in shards):
        return
    firsts = {(p["stem"], p["count"]): n for n in snapshot.files if (p := _SHARD.fullmatch(n))}
    for name in firsts.values():
        if all(shard in snapshot.files for shard in _all_shards(snapshot, name)):
            raise CheckpointError(
                ErrorCode.INVALID_INDEX,
                f"{snapshot.files[index].uri} is stale: it names {min(shards)}, and the folder "
                f"holds another, whole set of shards, such as {name}; delete the index",
            )


def shard_file(snapshot: Snapshot, shard: str, named_by: str) -> File:
    if shard not in snapshot.files:
        raise CheckpointError(
            ErrorCode.MISSING_SHARD,
            f"{shard} is missing from {snapshot.folder}, and {named_by} needs it; "
            "finish the download",
        )
    return snapshot.files[shard]


def merge_shards(
    snapshot: Snapshot, found: list[PlainTensor], weight_map: Mapping[str, str]
) -> dict[str, PlainTensor]:
    tensors: dict[str, PlainTensor] = {}
    for tensor in found:
        # Not by the file's own name, which differs while it waits for the verdict.
        if tensor.name in weight_map and snapshot.files[weight_map[tensor.name]] is not tensor.file:
            continue
        if tensor.name in tensors:
            raise CheckpointError(
                ErrorCode.INVALID_INDEX,
                f"{tensor.name} is in both {tensors[tensor.name].file.uri} and "
                f"{tensor.file.name}, and no index says which counts; save the model again",
            )
        tensors[tensor.name] = tensor
    for name, shard in weight_map.items():
        if name not in tensors:
            raise CheckpointError(
                ErrorCode.MISSING_TENSOR,
                f"the index of {snapshot.folder} puts {name} in {shard}, which lacks it; "
                "the index is stale, or the files come from different revisions, so save or "
                "download them again",
            )
    if not tensors:
        raise CheckpointError(ErrorCode.MISSING_TENSOR, f"{snapshot.uri} holds no tensors")
    return tensors
