"""FP8 in blocks as DeepSeek ships it, which transformers, vLLM and SGLang call `fp8`."""

from collections.abc import Iterable, Sequence

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.checkpoint import FormatRules
from weighbridge.checkpoint.encoding import InputQuantization
from weighbridge.checkpoint.refusals import inconsistent, listed_modules, unsupported
from weighbridge.checkpoint.views import matrices_of, stacked
from weighbridge.formats.layouts.exclusions import all_but
from weighbridge.formats.layouts.layout import Declares, Outline, WritableLayout
from weighbridge.formats.layouts.parts import Names, Parts, store_parts
from weighbridge.formats.layouts.runtime_faults import (
    fusing_faults,
)
from weighbridge.formats.schemes.fp8 import BLOCK, KV_ROUNDING, Fp8, largest_code, static_inputs
from weighbridge.formats.schemes.scheme import WrongPartError
from weighbridge.writing.stored import StoredTensor
from weighbridge_kernels.blocks import Block
from weighbridge_kernels.dtypes import E4M3

_NAMES: Names = {
    "codes": "weight",
    # Despite `_inv`, codes are multiplied by the scales.
    "scales": "weight_scale_inv weight_scale scale qscale_weight",
    "input_scale": "input_scale activation_scale qscale_act",
}


class DeepSeek(WritableLayout[Fp8]):
    method, name = "fp8", "deepseek"
    rules = FormatRules("quantized", kv_rounding=KV_ROUNDING, faults=fusing_faults)

    def read(self, stored: Checkpoint, declared: Config) -> Iterable[Tensor]:
        if "fp4" in (stored.setting("expert_dtype"), declared.get("expert_dtype")):
            raise unsupported(stored, "holds FP4 experts in DeepSeek's packing")
        parts, block, hardware = Parts(stored), _block(stored, declared), declared.get("hardware")
        dynamic = InputQuantization(
            "group" if block else "token",
            largest_code(hardware),
            scale_dtype="e8m0" if declared.get("scale_fmt") == "ue8m0" else "float32",
            group_size=(block or BLOCK)[1],
        )
        inputs = None if declared.get("activation_scheme") == "none" else dynamic
        for module, codes in parts.codes([(E4M3, "weight")]):
            scales = parts.take(module, _NAMES["scales"])
            if declared.get("activation_scheme") == "static":
                inputs = static_inputs(
                    parts.take_number(module, _NAMES["input_scale"]), dynamic.limit
                )
            # Scripts for Gaudi re-encode blocks as channels, and keep the name and the config.
            is_by_channel = scales.shape in ((codes.rows,), (codes.rows, 1)) and codes.rows > 1
            scheme = Fp8("channel" if is_by_channel else block or "tensor", hardware)
            parts.put(codes, scheme.decode(codes.name, {"codes": codes, "scales": scales}, inputs))
        for stack in stored.tensors.values():
            if block and stack.dtype == E4M3 and len(stack.shape) == 3 and 0 not in stack.shape:
                parts.put(stack, _stacked_experts(parts, stack, Fp8(block), dynamic))
        return parts.tensors()

    def declares(self, stored: Checkpoint, declared: Config) -> Declares:
        listed = listed_modules(stored, declared, "modules_to_not_convert", "ignored_layers")
        # Without a list, as in DeepSeek's own config, runtimes still leave these alone.
        return all_but(listed or ["lm_head", "gate", "eh_proj", "shared_head", "weights_proj"])

    def store(self, weight: Tensor, group: Sequence[Tensor], scheme: Fp8) -> list[StoredTensor]:
        return store_parts(weight, scheme.encode(weight, group), _NAMES)

    def declare(self, outline: Outline[Fp8]) -> Config:
        declared = block_config(outline.exclusions.as_names(), outline.scheme.power_of_two)
        return declared | outline.scheme.hardware_entry


def block_config(unquantized: list[str], power_of_two: bool = False) -> Config:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(BLOCK),
        **({"scale_fmt": "ue8m0"} if power_of_two else {}),
        "modules_to_not_convert": unquantized,
    }


def _block(stored: Checkpoint, declared: Config) -> Block | None:
    match declared.get("weight_block_size"):
        case None:
            return None
        case [int(rows), int(cols)] if min(rows, cols) > 0:
            return rows, cols
    raise inconsistent(stored, "`weight_block_size` in its config is not two positive numbers")


def _stacked_experts(parts: Parts, codes: Tensor, scheme: Fp8, inputs: InputQuantization) -> Tensor:
    module, _, name = codes.name.rpartition(".")
    scales = parts.take(module, f"{name}_scale_inv")
    if len(scales.shape) != 3 or scales.shape[0] != codes.shape[0]:
        raise WrongPartError(scales, f"a grid of scales for each of {codes.shape[0]} experts")
    pairs = zip(matrices_of(codes), matrices_of(scales), strict=True)
    experts = [scheme.decode(codes.name, {"codes": c, "scales": s}, inputs) for c, s in pairs]
    return stacked(codes.name, codes.shape, experts)
