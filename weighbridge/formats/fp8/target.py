"""The `fp8` target."""

from weighbridge.blueprint import Blueprint
from weighbridge.checkpoint import Checkpoint
from weighbridge.formats.fp8 import compressed_tensors, deepseek, scale_weight
from weighbridge.formats.quantizing import design_quantized
from weighbridge.request import Fp8Target

_LAYOUTS = {
    "compressed-tensors": compressed_tensors,
    "deepseek": deepseek,
    "scale-weight": scale_weight,
}


def design(source: Checkpoint, target: Fp8Target) -> Blueprint:
    layout = _LAYOUTS[target.layout]
    return design_quantized(
        source,
        target,
        store=lambda weight, group: layout.store(weight, group, target),
        quantization_config=lambda unquantized: layout.quantization_config(target, unquantized),
        documents=layout.DOCUMENTS,
        head_by_default=layout.QUANTIZES_HEAD,
    )
