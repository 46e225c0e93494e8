"""The `fp8` target, in each of its layouts."""

from collections.abc import Sequence

from weighbridge.blueprint import Blueprint
from weighbridge.checkpoint import Checkpoint, Config
from weighbridge.families.exclusions import Exclusions
from weighbridge.families.roles import module_of
from weighbridge.formats import compressed_tensors
from weighbridge.formats.fp8 import deepseek, scale_weight
from weighbridge.formats.fp8.quantizer import BLOCK, per_block, per_channel, per_tensor
from weighbridge.formats.fp8.tensor import largest_code
from weighbridge.formats.quantizing import Layout, design_quantized
from weighbridge.formats.safetensors.writer import Documents
from weighbridge.formats.stored import StoredTensor
from weighbridge.request import Fp8Target
from weighbridge.tensor import Tensor
from weighbridge_kernels.dtypes import F32


class _Fp8Layout(Layout):
    def __init__(self, target: Fp8Target) -> None:
        self.target = target
        self.name = target.layout
        self.granularity = target.granularity or target.default_granularity
        self.encoding = f"fp8-{self.granularity}"
        self.block = BLOCK if self.granularity == "block" else (1, 1)
        for_gaudi = target.hardware != "any" or target.layout == "scale-weight"
        backoff = target.weight_backoff or (scale_weight.BACKOFF if for_gaudi else 1)
        self.limit = largest_code(target.hardware) * backoff
        # No runtime reads this. It tells a later check which codes are allowed.
        self.hardware = {} if target.hardware == "any" else {"hardware": target.hardware}


class _CompressedTensors(_Fp8Layout):
    def store(self, weight: Tensor, group: Sequence[Tensor]) -> list[StoredTensor]:
        name, rounded = f"{module_of(weight.name)}.weight_scale", self.target.power_of_two_scales
        if self.granularity == "tensor":
            # Shape [1]: transformers refuses [].
            return per_tensor(weight, group, self.limit, name, F32, (1,), power_of_two=rounded)
        quantize = per_block if self.granularity == "block" else per_channel
        return quantize(weight, self.limit, name, rounded)

    def quantization_config(self, exclusions: Exclusions) -> Config:
        weights: Config = {"num_bits": 8, "strategy": self.granularity}
        inputs: Config = {"num_bits": 8, "strategy": "token", "dynamic": True}
        if self.granularity == "block":
            weights["block_structure"] = list(BLOCK)
            inputs |= {"strategy": "group", "group_size": BLOCK[1]}
        declared = compressed_tensors.quantization_config(
            "float-quantized",
            weights,
            inputs if self.target.activations == "dynamic" else None,
            exclusions,
        )
        return declared | self.hardware


class _DeepSeek(_Fp8Layout):
    def store(self, weight: Tensor, group: Sequence[Tensor]) -> list[StoredTensor]:
        name = f"{module_of(weight.name)}.{deepseek.SCALE_NAME}"
        return per_block(weight, self.limit, name, self.target.power_of_two_scales)

    def quantization_config(self, exclusions: Exclusions) -> Config:
        declared = deepseek.block_config(exclusions.as_names(), self.target.power_of_two_scales)
        return declared | self.hardware


class _ScaleWeight(_Fp8Layout):
    quantizes_head = True

    def store(self, weight: Tensor, group: Sequence[Tensor]) -> list[StoredTensor]:
        return scale_weight.store(weight, self.limit, self.target.power_of_two_scales)

    def quantization_config(self, exclusions: Exclusions) -> Config:
        # transformers would take the codes for weights. It only warns of a `quant_method` that it
        # does not know, but refuses a config that has none.
        return {"layout": self.name, "activations": self.target.activations, **self.hardware}

    def documents(self, declared: Config) -> Documents:
        return scale_weight.DOCUMENTS


_LAYOUTS: dict[str, type[_Fp8Layout]] = {
    "compressed-tensors": _CompressedTensors,
    "deepseek": _DeepSeek,
    "scale-weight": _ScaleWeight,
}


def design(source: Checkpoint, target: Fp8Target) -> Blueprint:
    return design_quantized(source, target, _LAYOUTS[target.layout](target))
