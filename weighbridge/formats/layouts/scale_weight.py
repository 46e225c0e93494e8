"""FP8 in the layout of Intel Neural Compressor's DeepSeek example: a bfloat16 scale per tensor."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.checkpoint.encoding import InputQuantization
from weighbridge.checkpoint.refusals import inconsistent
from weighbridge.families.roles import module_of
from weighbridge.formats.containers.safetensors.writer import Documents, small_safetensors
from weighbridge.formats.schemes.fp8 import fp8_weight, largest_code, static_inputs
from weighbridge.formats.schemes.fp8_rounding import per_tensor
from weighbridge.formats.schemes.parts import Parts
from weighbridge.storage.storable import storable
from weighbridge.writing.engine import Stream
from weighbridge.writing.stored import StoredTensor
from weighbridge_kernels.dtypes import BF16, E4M3

BACKOFF = 0.5
INPUT_BACKOFF = 0.25


def store(weight: Tensor, limit: float, power_of_two: bool) -> list[StoredTensor]:
    """Nothing that reads this layout fuses layers, so each has a scale of its own."""
    name = f"{module_of(weight.name)}.scale_weight"

    def note(stream: Stream, scale: float) -> None:
        stream.notes[name] = scale

    return per_tensor(weight, [weight], limit, name, BF16, (), note, power_of_two)


@storable
def _all_scales(notes: Mapping[str, Any]) -> bytes:
    return small_safetensors({name: np.array(notes[name], BF16) for name in sorted(notes)})


DOCUMENTS: Documents = {"scales.safetensors": _all_scales}


def decode(stored: Checkpoint, quantization: Mapping[str, Any]) -> dict[str, Tensor]:
    limit = largest_code(quantization.get("hardware"))
    dynamic = InputQuantization("tensor", limit * BACKOFF, "bfloat16")
    inputs = None if quantization.get("activations") == "none" else dynamic
    parts = Parts(stored)
    for module, codes in parts.codes(E4M3):
        scale = parts.take(f"{module}.scale_weight")
        name, own = f"{module}.scale_input", inputs
        if parts.has(name) or quantization.get("activations") == "static":
            own = static_inputs(parts.take_number(name), limit)
        parts.put(codes, fp8_weight(parts, codes, scale, "tensor", own, limit))
    tensors = parts.joined()
    if stray := [name for name in tensors if name.endswith((".scale_weight", ".scale_input"))]:
        raise inconsistent(stored, f"{stray[0]} is no scale of an FP8 weight")
    return tensors
