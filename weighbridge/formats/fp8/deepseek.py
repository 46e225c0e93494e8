"""FP8 in blocks as DeepSeek ships it, which transformers, vLLM and SGLang call `fp8`."""

from collections.abc import Mapping, Sequence
from typing import Any

from weighbridge.checkpoint import Checkpoint, Config
from weighbridge.encoding import InputQuantization
from weighbridge.families.roles import module_of
from weighbridge.formats.fp8.quantizer import BLOCK, per_block
from weighbridge.formats.fp8.tensor import Fp8Tensor, fp8_encoding, is_fp8
from weighbridge.formats.layouts import inconsistent, unsupported
from weighbridge.formats.safetensors.writer import Documents
from weighbridge.formats.stored import StoredTensor
from weighbridge.request import Fp8Target
from weighbridge.tensor import Tensor
from weighbridge_kernels import fp8
from weighbridge_kernels.blocks import grid_shape

QUANTIZES_HEAD = False
DOCUMENTS: Documents = {}


def _scale_name(weight: Tensor) -> str:
    # Despite the name, codes are multiplied by it.
    return f"{module_of(weight.name)}.weight_scale_inv"


def store(weight: Tensor, group: Sequence[Tensor], target: Fp8Target) -> list[StoredTensor]:
    return per_block(weight, fp8.E4M3_MAX * (target.weight_backoff or 1), _scale_name(weight))


def quantization_config(target: Fp8Target, unquantized: list[str]) -> Config:
    return block_config(unquantized)


def block_config(unquantized: list[str]) -> Config:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(BLOCK),
        "modules_to_not_convert": unquantized,
    }


def decode(stored: Checkpoint, quantization: Mapping[str, Any]) -> dict[str, Tensor]:
    match quantization.get("weight_block_size"):
        case [int(rows), int(cols)] if min(rows, cols) > 0:
            block = rows, cols
        case _:
            raise unsupported(stored, "is FP8 with no `weight_block_size`")
    encoding = fp8_encoding("block", InputQuantization("group", group_size=cols))
    tensors = dict(stored.tensors)
    for name, weight in stored.tensors.items():
        if is_fp8(weight):
            scales, grid = tensors.pop(_scale_name(weight), None), grid_shape(weight.shape, block)
            if scales is None or not scales.is_float or scales.shape != grid:
                raise inconsistent(stored, f"{name} needs a weight_scale_inv of {grid} floats")
            tensors[name] = Fp8Tensor(weight, scales, block, encoding)
    return tensors
