"""The `fp8` target, in each of its layouts."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.targets import Fp8Target
from weighbridge.families.roles import module_of
from weighbridge.formats.containers.safetensors.writer import Documents
from weighbridge.formats.layouts import compressed_tensors, deepseek, modelopt, scale_weight
from weighbridge.formats.layouts.exclusions import Exclusions
from weighbridge.formats.schemes.calibrated import attention_of, calibrated_scale, kv_key
from weighbridge.formats.schemes.fp8 import largest_code
from weighbridge.formats.schemes.fp8_rounding import (
    BLOCK,
    per_block,
    per_channel,
    per_tensor,
    scales_for,
)
from weighbridge.formats.targets.quantizing import Layout, design_quantized
from weighbridge.writing.blueprint import Blueprint
from weighbridge.writing.stored import StoredTensor
from weighbridge_kernels.dtypes import BF16, F32, Array


class _Fp8Layout(Layout):
    input_scale_name = "input_scale"
    scale_dtype = F32
    scale_shape: tuple[int, ...] = ()

    def __init__(self, target: Fp8Target) -> None:
        self.target = target
        self.name = target.layout
        self.granularity = target.granularity or target.default_granularity
        self.encoding = f"fp8-{self.granularity}"
        self.block = BLOCK if self.granularity == "block" else (1, 1)
        for_gaudi = target.hardware != "any" or target.layout == "scale-weight"
        backoff = target.weight_backoff or (scale_weight.BACKOFF if for_gaudi else 1)
        self.limit = largest_code(target.hardware) * backoff
        input_backoff = target.input_backoff or (scale_weight.INPUT_BACKOFF if for_gaudi else 1)
        self.input_limit = largest_code(target.hardware) * input_backoff
        # No runtime reads this. It tells a later check which codes are allowed.
        self.hardware = {} if target.hardware == "any" else {"hardware": target.hardware}

    @abstractmethod
    def store_weight(self, weight: Tensor, group: Sequence[Tensor]) -> list[StoredTensor]: ...

    def store(self, weight: Tensor, group: Sequence[Tensor]) -> list[StoredTensor]:
        stored = self.store_weight(weight, group)
        if self.target.activations != "static":
            return stored
        name = f"{module_of(weight.name)}.{self.input_scale_name}"
        return [*stored, self._calibrated(name, [t.name for t in group], self.input_limit)]

    def store_beside(self, tensor: Tensor) -> list[StoredTensor]:
        if not self.target.kv_cache or not (attention := attention_of(tensor)):
            return []
        module, layer = attention
        limit = largest_code(self.target.hardware)
        return [
            self._calibrated(self.kv_scale_name(module, tensor, part), [kv_key(layer, part)], limit)
            for part in "kv"
        ]

    def kv_scale_name(self, attention: str, keys: Tensor, part: str) -> str:
        return f"{attention}.{part}_scale"

    def _calibrated(self, name: str, measured: list[str], limit: float) -> StoredTensor:
        def scale_for(peak: float) -> Array:
            rounded = self.target.power_of_two_scales
            return scales_for(np.full(1, peak, F32), limit, self.scale_dtype, rounded)

        is_noted = self.name == "scale-weight"
        return calibrated_scale(
            name, self.scale_dtype, self.scale_shape, measured, scale_for, is_noted
        )


class _CompressedTensors(_Fp8Layout):
    scale_shape = (1,)  # transformers refuses []

    def store_weight(self, weight: Tensor, group: Sequence[Tensor]) -> list[StoredTensor]:
        name, rounded = f"{module_of(weight.name)}.weight_scale", self.target.power_of_two_scales
        if self.granularity == "tensor":
            return per_tensor(
                weight, group, self.limit, name, F32, self.scale_shape, power_of_two=rounded
            )
        quantize = per_block if self.granularity == "block" else per_channel
        return quantize(weight, self.limit, name, rounded)

    def quantization_config(self, exclusions: Exclusions) -> Config:
        weights: Config = {"num_bits": 8, "strategy": self.granularity}
        inputs: Config = {"num_bits": 8, "strategy": "token", "dynamic": True}
        if self.granularity == "block":
            weights["block_structure"] = list(BLOCK)
            inputs |= {"strategy": "group", "group_size": BLOCK[1]}
        static = {"num_bits": 8, "strategy": "tensor", "dynamic": False}
        declared = compressed_tensors.quantization_config(
            "float-quantized",
            weights,
            {"dynamic": inputs, "static": static}.get(self.target.activations),
            exclusions,
            static if self.target.kv_cache else None,
        )
        return declared | self.hardware


class _ModelOpt(_Fp8Layout):
    def store_weight(self, weight: Tensor, group: Sequence[Tensor]) -> list[StoredTensor]:
        name, rounded = f"{module_of(weight.name)}.weight_scale", self.target.power_of_two_scales
        return per_tensor(weight, group, self.limit, name, F32, (), power_of_two=rounded)

    def kv_scale_name(self, attention: str, keys: Tensor, part: str) -> str:
        projection = "qkv" if keys.name.endswith(".qkv_proj.weight") else part
        return f"{attention}.{projection}_proj.{part}_scale"

    def quantization_config(self, exclusions: Exclusions) -> Config:
        kv_cache = self.target.kv_cache
        declared = modelopt.quantization_config("FP8", {"num_bits": 8}, exclusions, kv_cache)
        return declared | self.hardware

    def documents(self, declared: Config) -> Documents:
        return modelopt.documents(declared)


class _DeepSeek(_Fp8Layout):
    def store_weight(self, weight: Tensor, group: Sequence[Tensor]) -> list[StoredTensor]:
        name = f"{module_of(weight.name)}.{deepseek.SCALE_NAME}"
        return per_block(weight, self.limit, name, self.target.power_of_two_scales)

    def quantization_config(self, exclusions: Exclusions) -> Config:
        declared = deepseek.block_config(exclusions.as_names(), self.target.power_of_two_scales)
        return declared | self.hardware


class _ScaleWeight(_Fp8Layout):
    quantizes_head = True
    input_scale_name = "scale_input"
    scale_dtype = BF16

    def store_weight(self, weight: Tensor, group: Sequence[Tensor]) -> list[StoredTensor]:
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
    "modelopt": _ModelOpt,
    "scale-weight": _ScaleWeight,
}


def design(source: Checkpoint, target: Fp8Target) -> Blueprint:
    if target.kv_cache and not any(map(attention_of, source.tensors.values())):
        raise RequestError(
            ErrorCode.INVALID_REQUEST,
            f"target.kv_cache: {source.uri} has no `self_attn.k_proj`, beside which runtimes look "
            "for these scales; leave the option out",
        )
    return design_quantized(source, target, _LAYOUTS[target.layout](target))
