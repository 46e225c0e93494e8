"""FP8 in the layout of Intel Neural Compressor's DeepSeek example: a bfloat16 scale per tensor."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from weighbridge.checkpoint import Checkpoint, Config
from weighbridge.encoding import InputQuantization
from weighbridge.engine import Stream
from weighbridge.families.roles import module_of
from weighbridge.formats.fp8.quantizer import per_tensor
from weighbridge.formats.fp8.tensor import Fp8Tensor, fp8_encoding, is_fp8
from weighbridge.formats.layouts import inconsistent
from weighbridge.formats.safetensors.writer import Documents, small_safetensors
from weighbridge.formats.stored import StoredTensor
from weighbridge.request import Fp8Target
from weighbridge.tensor import Tensor
from weighbridge_kernels import fp8
from weighbridge_kernels.dtypes import BF16

QUANTIZES_HEAD = True
_BACKOFF = 0.5


def _scale_name(weight: Tensor) -> str:
    return f"{module_of(weight.name)}.scale_weight"


def store(weight: Tensor, group: Sequence[Tensor], target: Fp8Target) -> list[StoredTensor]:
    """Nothing that reads this layout fuses layers, so each has a scale of its own."""
    name = _scale_name(weight)

    def note(stream: Stream, scale: float) -> None:
        stream.notes[name] = scale

    limit = fp8.E4M3_MAX * (target.weight_backoff or _BACKOFF)
    return per_tensor(weight, [weight], limit, name, BF16, (), note)


def _all_scales(notes: Mapping[str, Any]) -> bytes:
    return small_safetensors({name: np.array(notes[name], BF16) for name in sorted(notes)})


DOCUMENTS: Documents = {"scales.safetensors": _all_scales}


def quantization_config(target: Fp8Target, unquantized: list[str]) -> Config:
    # transformers would take the codes for weights. It only warns of a `quant_method` that it does
    # not know, but refuses a config that has none.
    return {"layout": "scale-weight", "activations": target.activations}


def decode(stored: Checkpoint, quantization: Mapping[str, Any]) -> dict[str, Tensor]:
    inputs = InputQuantization("tensor", fp8.E4M3_MAX * _BACKOFF, "bfloat16")
    encoding = fp8_encoding("tensor", None if quantization.get("activations") == "none" else inputs)
    tensors = dict(stored.tensors)
    for name, weight in stored.tensors.items():
        if is_fp8(weight):
            scale = tensors.pop(_scale_name(weight), None)
            if scale is None or not scale.is_float or math.prod(scale.shape) != 1:
                raise inconsistent(stored, f"{name} needs a scale_weight of one float")
            tensors[name] = Fp8Tensor(weight, scale, (weight.rows, weight.cols), encoding)
    if stray := [name for name in tensors if name.endswith((".scale_weight", ".scale_input"))]:
        raise inconsistent(stored, f"{stray[0]} is no scale of an FP8 weight")
    return tensors
