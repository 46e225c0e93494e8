"""What a checkpoint holds, from its headers. It describes even one that cannot be converted."""

from weighbridge.checkpoint import Checkpoint
from weighbridge.checkpoint.side_files import read_config
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.inspection import InspectedTensor, Inspection
from weighbridge.formats.containers.safetensors.shards import read_shards
from weighbridge.formats.registry import read_checkpoint, source_of
from weighbridge.formats.sources import gguf, gguf_inspection, safetensors
from weighbridge.formats.sources.summary import summarize
from weighbridge.storage.snapshot import Snapshot


def inspect_checkpoint(snapshot: Snapshot) -> Inspection:
    if source_of(snapshot) is gguf:
        return gguf_inspection.inspect(snapshot)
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
