"""Every source, target and scheme. The rest of the library reaches formats only through this."""

import re
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from weighbridge.checkpoint import Checkpoint, Edit
from weighbridge.contract import targets as options
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.targets import Target
from weighbridge.families.experts import unstack_experts
from weighbridge.formats.schemes.fp4 import MXFP4_INPUTS, Mxfp4, Nvfp4, nvfp4_inputs
from weighbridge.formats.schemes.fp8 import Fp8
from weighbridge.formats.schemes.integers.scheme import Integers
from weighbridge.formats.schemes.scheme import Scheme
from weighbridge.formats.sources import amx as amx_source
from weighbridge.formats.sources import gguf, pytorch, safetensors
from weighbridge.formats.sources.adapter import adapter_files as adapter_files
from weighbridge.formats.sources.adapter import merge_adapter as merge_adapter
from weighbridge.formats.targets import amx, fp4, fp8, integers, mixed, torch
from weighbridge.formats.targets.mixed import Mixer as Mixer
from weighbridge.storage.snapshot import Snapshot
from weighbridge.writing.blueprint import Blueprint

T = TypeVar("T", bound=Target)


class Source(Protocol):
    def recognizes(self, snapshot: Snapshot) -> bool:
        """Goes by the files' names alone."""

    def read(
        self, snapshot: Snapshot, config_from: Snapshot | None, stored_names: bool
    ) -> Checkpoint:
        """Reads headers and small files only. `stored_names` undoes no change of names or rows."""


@dataclass(frozen=True)
class TargetFormat(Generic[T]):
    options: type[T]
    design: Callable[[Checkpoint, T], Blueprint]
    edits: Sequence[Edit] = ()
    """The source is planned, and the reference compared, as these leave them."""


# The first one wins: beside weights in another format, GGUF files are taken for copies of those.
SOURCES: tuple[Source, ...] = (amx_source, safetensors, pytorch, gguf)

TARGETS: tuple[TargetFormat[Any], ...] = (
    TargetFormat(options.Fp8Target, fp8.design, [unstack_experts]),
    TargetFormat(options.Nvfp4Target, fp4.design_nvfp4, [unstack_experts]),
    TargetFormat(options.Mxfp4Target, fp4.design_mxfp4, [unstack_experts]),
    TargetFormat(options.Int4Target, integers.design_int4, [unstack_experts]),
    TargetFormat(options.Int8Target, integers.design_int8, [unstack_experts]),
    TargetFormat(options.MixedTarget, mixed.design, [unstack_experts]),
    TargetFormat(options.TorchTarget, torch.design),
    TargetFormat(options.AmxTarget, amx.design),
)

SCHEMES: tuple[type[Scheme], ...] = (Fp8, Nvfp4, Mxfp4, Integers)

UNASKED_INPUTS = {Mxfp4.name: MXFP4_INPUTS, Nvfp4.name: nvfp4_inputs(lambda: 1.0)}
"""A runtime that rounds inputs of its own accord does it so, for weights of each encoding."""

FORMAT_TAG = re.compile(
    r"(?i).*(gguf|gptq|awq|mlx|onnx|openvino|imatrix|bitsandbytes|compressed.tensors|modelopt|amx"
    r"|fp\d|bf16|int\d|nf4|\d.?bit|w\da\d|quantiz).*|mixed|torch|pytorch|safetensors"
    r"|transformers\.js|llama.?cpp"
)
"""These tags of the Hub name a format, so they do not hold for a converted model."""


def source_of(snapshot: Snapshot) -> Source:
    for source in SOURCES:
        if source.recognizes(snapshot):
            return source
    raise _unrecognized(snapshot)


def read_checkpoint(
    snapshot: Snapshot, config_from: Snapshot | None = None, stored_names: bool = False
) -> Checkpoint:
    return source_of(snapshot).read(snapshot, config_from, stored_names)


def edited_for(target: Target, checkpoint: Checkpoint) -> Checkpoint:
    for edit in _format_of(target).edits:
        checkpoint = edit(checkpoint)
    return checkpoint


def design_output(
    checkpoint: Checkpoint, target: Target, runtime: str | None = None, high: Set[str] | None = None
) -> Blueprint:
    """Only a mix uses `runtime`, and `high`: its groups of 8 bits, once they are known."""
    if isinstance(target, options.MixedTarget):
        return Mixer(checkpoint, target, runtime).design(high)
    return _format_of(target).design(checkpoint, target)


def extreme_designs(checkpoint: Checkpoint, target: Target, runtime: str) -> list[Blueprint]:
    """Returns a low, a mixed and a high result, any of which a budget may turn out to give."""
    if not isinstance(target, options.MixedTarget) or not (target.max_size or target.max_kl):
        return []
    mixer = Mixer(checkpoint, target, runtime)
    return [mixer.design(set()), mixer.design({*mixer.free[:1]}), mixer.design({*mixer.free})]


def _format_of(target: Target) -> TargetFormat[Any]:
    return next(each for each in TARGETS if isinstance(target, each.options))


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
