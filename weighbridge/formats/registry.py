"""Every format, by the module that holds it. A module is imported when a job first needs it."""

from dataclasses import replace
from importlib import import_module
from types import ModuleType

from weighbridge.checkpoint import Checkpoint
from weighbridge.checkpoint.side_files import stand_in
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.targets import Target
from weighbridge.families.experts import unstack_experts
from weighbridge.storage.snapshot import Snapshot
from weighbridge.writing.blueprint import Blueprint

# Each has `recognizes(snapshot)`, which goes by file names, and `read(snapshot)`. The first wins.
_READERS = [
    "weighbridge.formats.sources.amx",
    "weighbridge.formats.sources.safetensors",
    "weighbridge.formats.sources.pytorch",
]
# Its reader rebuilds the model's names and config, and so is told what the request says of them.
_GGUF = "weighbridge.formats.sources.gguf"

# Each has `design(checkpoint, target) -> Blueprint`.
_TARGETS = {
    "amx": "weighbridge.formats.targets.amx",
    "fp8": "weighbridge.formats.targets.fp8",
    "mxfp4": "weighbridge.formats.targets.fp4",
    "nvfp4": "weighbridge.formats.targets.fp4",
    "torch": "weighbridge.formats.targets.torch",
}


def _reader_of(snapshot: Snapshot) -> ModuleType | None:
    return next((r for r in map(import_module, _READERS) if r.recognizes(snapshot)), None)


def is_gguf(snapshot: Snapshot) -> bool:
    """Beside weights in another format, GGUF files are taken for copies of those."""
    return not _reader_of(snapshot) and import_module(
        "weighbridge.formats.containers.gguf.parts"
    ).holds_gguf(snapshot)


def read_checkpoint(
    snapshot: Snapshot, config_from: Snapshot | None = None, stored_names: bool = False
) -> Checkpoint:
    """Reads headers and small files only. `stored_names` leaves a GGUF's tensors as they are."""
    if is_gguf(snapshot):
        model: Checkpoint = import_module(_GGUF).read(snapshot, config_from, stored_names)
        return model
    reader = _reader_of(snapshot)
    if reader is None:
        raise _unrecognized(snapshot)
    checkpoint: Checkpoint = reader.read(snapshot)
    if config_from is None:
        return checkpoint
    config, side_files = stand_in(checkpoint.side_files, config_from)
    return replace(checkpoint, config=config, side_files=side_files)


def as_seen_by(target: Target, checkpoint: Checkpoint) -> Checkpoint:
    """Some targets write stacked experts one by one, and so plan and weigh them one by one."""
    return unstack_experts(checkpoint) if target.format in ("fp8", "mxfp4", "nvfp4") else checkpoint


def design_output(checkpoint: Checkpoint, target: Target) -> Blueprint:
    blueprint: Blueprint = import_module(_TARGETS[target.format]).design(checkpoint, target)
    return blueprint


def _unrecognized(snapshot: Snapshot) -> CheckpointError:
    inside = sorted(
        {n.partition("/")[0] for n in snapshot.files if "/" in n and n.endswith(".safetensors")}
    )
    cure = (
        f"name one of its subfolders: {', '.join(inside)}"
        if inside
        else "name a model's folder, or its weight file"
    )
    return CheckpointError(
        ErrorCode.UNKNOWN_FORMAT,
        f"{snapshot.uri} holds no weights in a format that can be read; {cure}",
    )
