"""Reads safetensors checkpoints, plain or in one of the quantized layouts."""

from weighbridge.checkpoint import Checkpoint
from weighbridge.checkpoint.side_files import read_config, select_side_files, with_config_from
from weighbridge.formats.containers.safetensors.shards import INDEX_SUFFIX, SUFFIX, read_shards
from weighbridge.formats.layouts import comfy
from weighbridge.formats.layouts.amx import tensors_reader
from weighbridge.formats.layouts.detection import decode_layout
from weighbridge.formats.layouts.swizzled import with_swizzled
from weighbridge.formats.sources import mistral
from weighbridge.storage.snapshot import Snapshot


def recognizes(snapshot: Snapshot) -> bool:
    names = [snapshot.named] if snapshot.named else snapshot.files
    return any("/" not in name and name.endswith((SUFFIX, SUFFIX + INDEX_SUFFIX)) for name in names)


def read(snapshot: Snapshot, config_from: Snapshot | None, stored_names: bool) -> Checkpoint:
    tensors, metadata = read_shards(snapshot)
    config, side_files = read_config(snapshot), select_side_files(snapshot)
    stored = Checkpoint(snapshot.uri, "safetensors", config, tensors, side_files)
    if tensors_reader.recognizes(metadata):
        return with_config_from(tensors_reader.decode(stored, metadata), config_from)
    if mistral.is_native(stored, snapshot.files):
        return with_config_from(mistral.restore(stored, snapshot.files), config_from)
    decoded = decode_layout(stored, snapshot.files, comfy.declared_in(metadata))
    return with_config_from(with_swizzled(decoded, snapshot), config_from)
