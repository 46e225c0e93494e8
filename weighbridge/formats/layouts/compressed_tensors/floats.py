"""FP8, NVFP4 and MXFP4 in compressed-tensors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from weighbridge.checkpoint import Config, Tensor
from weighbridge.checkpoint.encoding import InputQuantization
from weighbridge.formats.layouts.compressed_tensors.compressor import (
    Compressor,
    Declaration,
)
from weighbridge.formats.layouts.parts import Names, Parts
from weighbridge.formats.schemes.fp4 import MXFP4_INPUTS, Mxfp4, Nvfp4, nvfp4_inputs
from weighbridge.formats.schemes.fp8 import MXFP8_INPUTS, Fp8, largest_code, static_inputs
from weighbridge.writing.stored import StoredTensor
from weighbridge_kernels.dtypes import E4M3, U8

_FLOATS = {"type": "float", "symmetric": True}


class Fp8Compressor(Compressor[Fp8]):
    scheme_type, codes = Fp8, ((E4M3, "weight"),)
    names: ClassVar[Names] = {
        "codes": "weight",
        "scales": "weight_scale",
        "input_scale": "input_scale",
    }

    def read_scheme(self, weights: Config, declared: Config) -> Fp8 | None:
        match weights if _are_floats(weights, 8) else None:
            case {"strategy": "tensor" | "channel" as covers}:
                return Fp8(covers, declared.get("hardware"))
            case {"strategy": "block", "block_structure": [int(rows), int(cols)]}:
                return Fp8((rows, cols), declared.get("hardware"))
            case {"strategy": "group", "group_size": int(cols)}:
                return Fp8((1, cols), declared.get("hardware"))
        return None

    def read_inputs(
        self, inputs: Config, declared: Config, parts: Parts, module: str
    ) -> InputQuantization | None:
        limit = largest_code(declared.get("hardware"))
        match inputs if _are_floats(inputs, 8) else None:
            case {"dynamic": True, "strategy": "token" | "tensor" as granularity}:
                return InputQuantization(granularity, limit)
            case {"dynamic": True, "group_size": 32, "scale_dtype": "torch.uint8"}:
                return MXFP8_INPUTS
            case {"dynamic": True, "strategy": "group", "group_size": int(size)} if size > 0:
                return InputQuantization("group", limit, group_size=size)
            case {"strategy": "tensor"}:
                return static_inputs(parts.take_number(module, self.names["input_scale"]), limit)
        return None

    def declare(self, scheme: Fp8) -> Declaration:
        weights = _FLOATS | {"num_bits": 8, "strategy": scheme.granularity}
        dynamic = _FLOATS | {"num_bits": 8, "strategy": "token", "dynamic": True}
        static = _FLOATS | {"num_bits": 8, "strategy": "tensor", "dynamic": False}
        if scheme.granularity == "block":
            weights["block_structure"] = list(scheme.block)
            dynamic |= {"strategy": "group", "group_size": scheme.block[1]}
        inputs = {"dynamic": dynamic, "static": static}.get(scheme.activations)
        kv_cache = static if scheme.has_kv_scales else None
        return Declaration("float-quantized", weights, inputs, kv_cache, scheme.hardware_entry)


class Nvfp4Compressor(Compressor[Nvfp4]):
    scheme_type, codes = Nvfp4, ((U8, "weight_packed"),)
    names: ClassVar[Names] = {
        "codes": "weight_packed",
        "scales": "weight_scale",
        "global_scale": "weight_global_scale",
        "input_scale": "input_global_scale",
    }

    def read_scheme(self, weights: Config, declared: Config) -> Nvfp4 | None:
        return Nvfp4(is_inverted=True) if _are_fp4(weights, "tensor_group", 16) else None

    def read_inputs(
        self, inputs: Config, declared: Config, parts: Parts, module: str
    ) -> InputQuantization | None:
        if not _are_fp4(inputs, "tensor_group", 16):
            return None
        return nvfp4_inputs(parts.take_number(module, self.names["input_scale"]), inverted=True)

    def store(self, weight: Tensor, group: Sequence[Tensor], scheme: Nvfp4) -> list[StoredTensor]:
        return super().store(weight, group, replace(scheme, is_inverted=True))

    def declare(self, scheme: Nvfp4) -> Declaration:
        weights = _fp4("tensor_group", 16) | {"scale_dtype": "torch.float8_e4m3fn"}
        inputs = weights | {"dynamic": "local"} if scheme.has_static_inputs else None
        return Declaration("nvfp4-pack-quantized", weights, inputs)


class Mxfp4Compressor(Compressor[Mxfp4]):
    scheme_type, codes = Mxfp4, ((U8, "weight_packed"),)
    names: ClassVar[Names] = {"codes": "weight_packed", "scales": "weight_scale"}

    def read_scheme(self, weights: Config, declared: Config) -> Mxfp4 | None:
        return Mxfp4() if _are_fp4(weights, "group", 32) else None

    def read_inputs(
        self, inputs: Config, declared: Config, parts: Parts, module: str
    ) -> InputQuantization | None:
        return MXFP4_INPUTS if _are_fp4(inputs, "group", 32) else None

    def declare(self, scheme: Mxfp4) -> Declaration:
        return Declaration(
            "mxfp4-pack-quantized", _fp4("group", 32) | {"scale_dtype": "torch.uint8"}
        )


def _fp4(strategy: str, group_size: int) -> Config:
    return _FLOATS | {"num_bits": 4, "strategy": strategy, "group_size": group_size}


def _are_floats(entry: Config, bits: int) -> bool:
    return (entry.get("type"), entry.get("num_bits")) == ("float", bits)


def _are_fp4(entry: Config, strategy: str, group_size: int) -> bool:
    grouping = entry.get("strategy"), entry.get("group_size")
    return _are_floats(entry, 4) and grouping == (strategy, group_size)
