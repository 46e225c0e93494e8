"""Scales that come from running the model: those of layers' inputs, and of the KV cache."""

import re
from collections.abc import Callable, Sequence

from weighbridge.checkpoint import Tensor
from weighbridge.families.roles import from_tower_on
from weighbridge.writing.engine import Stream
from weighbridge.writing.stored import StoredTensor
from weighbridge_kernels.dtypes import Array, DType

_KEYS = re.compile(r"(.*\blayers\.(\d+)\.self_attn)\.(?:k_proj|qkv_proj)\.weight")


def kv_key(layer: int, part: str) -> str:
    return f"kv_cache.{layer}.{part}"


def attention_of(weight: Tensor) -> tuple[str, int] | None:
    """For the projection that makes a layer's keys: its attention module, and its layer."""
    found = _KEYS.fullmatch(weight.name)
    return (found[1], int(found[2])) if found and not from_tower_on(weight.name) else None


def calibrated_scale(
    name: str,
    dtype: DType,
    shape: tuple[int, ...],
    measured: Sequence[str],
    scale_for: Callable[[float], Array],
    is_noted: bool = False,
) -> StoredTensor:
    """One scale for the largest of the `measured` peaks."""

    def write(stream: Stream) -> None:
        scale = scale_for(max(stream.peaks[key] for key in measured))
        stream.then(lambda: scale)
        if is_noted:
            stream.notes[name] = float(scale.item())

    return StoredTensor(name, dtype, shape, write)
