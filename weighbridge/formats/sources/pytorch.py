"""Reads `pytorch_model.bin`, single or sharded, and `.pt` state dicts."""

import re

from weighbridge.checkpoint import Checkpoint, Config
from weighbridge.checkpoint.side_files import read_config, select_side_files, with_config_from
from weighbridge.checkpoint.tensor import PlainTensor
from weighbridge.families.tying import HEAD
from weighbridge.formats.containers.pytorch.archive import read_archive
from weighbridge.formats.containers.safetensors import shards
from weighbridge.formats.containers.safetensors.shards import INDEX_SUFFIX, shard_file
from weighbridge.formats.layouts.detection import decode_layout
from weighbridge.storage.snapshot import Snapshot

_USUAL_NAMES = [
    f"{stem}.bin{index}"
    for stem in ("pytorch_model", "diffusion_pytorch_model", "adapter_model")
    for index in ("", INDEX_SUFFIX)
]
_SHARD = re.compile(r"(.*)-\d+-of-\d+\.bin")


def _candidates(snapshot: Snapshot) -> list[str]:
    if snapshot.named:
        is_ours = snapshot.named.removesuffix(INDEX_SUFFIX).endswith((".bin", ".pt", ".pth"))
        return [snapshot.named] if is_ours else []
    names = [name for name in snapshot.files if "/" not in name]
    usual = [name for name in _USUAL_NAMES if name in names]
    numbered = [name for name in names if _SHARD.fullmatch(name)]
    return usual or numbered[:1] or [name for name in names if name.endswith((".pt", ".pth"))]


def recognizes(snapshot: Snapshot) -> bool:
    return bool(_candidates(snapshot))


def read(snapshot: Snapshot, config_from: Snapshot | None, stored_names: bool) -> Checkpoint:
    name, *others = _candidates(snapshot)
    if others:
        raise shards.ambiguous(snapshot, [name, *others])
    if shard := _SHARD.fullmatch(name):
        name = shard_file(snapshot, f"{shard[1]}.bin{INDEX_SUFFIX}", name).name
    weight_map = shards.read_index(snapshot, name) if name.endswith(INDEX_SUFFIX) else {}
    names = sorted(set(weight_map.values())) or [name]
    files = [shard_file(snapshot, each, name) for each in names]
    found = [tensor for file in files for tensor in read_archive(file)]
    tensors, config = shards.merge_shards(snapshot, found, weight_map), read_config(snapshot)
    tensors = _without_tied_head(tensors, config)
    stored = Checkpoint(snapshot.uri, "pytorch", config, tensors, select_side_files(snapshot))
    return with_config_from(decode_layout(stored, snapshot.files), config_from)


def _without_tied_head(
    tensors: dict[str, PlainTensor], config: Config | None
) -> dict[str, PlainTensor]:
    """A pickle names tied weights twice, where safetensors leaves the head out."""
    head = tensors.get(HEAD)
    if head is None or config is None or config.get("tie_word_embeddings") is False:
        return tensors
    place = (head.file, head.offset, head.shape)
    if sum((t.file, t.offset, t.shape) == place for t in tensors.values()) > 1:
        return {name: tensor for name, tensor in tensors.items() if tensor is not head}
    return tensors
