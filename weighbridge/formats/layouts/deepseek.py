"""FP8 in blocks as DeepSeek ships it, which transformers, vLLM and SGLang call `fp8`.

DeepSeek V4 has MXFP4 experts in it. MiniMax calls it `mxfp8`, with a scale for 32 values of a row.
"""

from collections.abc import Iterable, Sequence
from typing import Literal

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.checkpoint import FormatRules
from weighbridge.checkpoint.config import EXPERT_DTYPE
from weighbridge.checkpoint.encoding import InputQuantization
from weighbridge.checkpoint.refusals import inconsistent, listed_modules
from weighbridge.checkpoint.views import Reshaped, matrices_of, stacked
from weighbridge.families.catalog import family_name
from weighbridge.families.experts import expert_stack_of
from weighbridge.formats.layouts.exclusions import all_but
from weighbridge.formats.layouts.layout import Declares, Outline, WritableLayout, named_method
from weighbridge.formats.layouts.parts import Names, Parts, store_parts
from weighbridge.formats.layouts.runtime_faults import (
    fusing_faults,
)
from weighbridge.formats.schemes.fp4 import Mxfp4
from weighbridge.formats.schemes.fp8 import (
    BLOCK,
    KV_ROUNDING,
    MX_BLOCK,
    Fp8,
    largest_code,
    static_inputs,
)
from weighbridge.formats.schemes.scheme import Part, WrongPartError, number_reader
from weighbridge.writing.stored import StoredTensor
from weighbridge_kernels.blocks import Block
from weighbridge_kernels.dtypes import E4M3, I8, U8

_MXFP8 = "mxfp8"
_NAMES: Names = {
    "codes": "weight",
    # Despite `_inv`, codes are multiplied by the scales.
    "scales": "weight_scale_inv weight_scale scale qscale_weight",
    "input_scale": "input_scale activation_scale qscale_act",
}


class DeepSeek(WritableLayout[Fp8]):
    method, name = "fp8", "deepseek"
    rules = FormatRules("quantized", kv_rounding=KV_ROUNDING, faults=fusing_faults)

    def is_named_by(self, declared: Config) -> bool:
        return named_method(declared) in (self.method, _MXFP8)

    def read(self, stored: Checkpoint, declared: Config) -> Iterable[Tensor]:
        parts, block, hardware = Parts(stored), _block(stored, declared), declared.get("hardware")
        has_powers_of_two = declared.get("scale_fmt") == "ue8m0" or named_method(declared) == _MXFP8
        dynamic = InputQuantization(
            "group" if block else "token",
            largest_code(hardware),
            scale_dtype="e8m0" if has_powers_of_two else "float32",
            group_size=(block or BLOCK)[1],
        )
        inputs = None if declared.get("activation_scheme") == "none" else dynamic
        for module, codes in parts.codes([(E4M3, "weight")]):
            scales = parts.take(module, _NAMES["scales"])
            if declared.get("activation_scheme") == "static":
                inputs = static_inputs(
                    parts.take_number(module, _NAMES["input_scale"]), dynamic.limit
                )
            scheme = Fp8(_covered(codes, scales, block), hardware)
            parts.put(codes, scheme.decode(codes.name, {"codes": codes, "scales": scales}, inputs))
        # `expert_dtype` may be left out, so the codes tell. Their inputs are rounded to FP8.
        for module, codes in parts.codes([(I8, "weight"), (U8, "weight")]):
            if expert_stack_of(codes.name):
                scales = parts.take(module, _NAMES["scales"])
                own: dict[Part, Tensor] = {"codes": codes, "scales": scales}
                parts.put(codes, Mxfp4().decode(codes.name, own, inputs))
        for stack in stored.tensors.values():
            if stack.dtype == E4M3 and len(stack.shape) == 3 and 0 not in stack.shape:
                parts.put(stack, _stacked_experts(parts, stack, block, dynamic))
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

    def settings(self, source: Checkpoint) -> Config:
        # Without this, runtimes take these families' experts for FP4.
        return {EXPERT_DTYPE: "fp8"} if family_name(source).startswith("deepseek_v4") else {}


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
            return MX_BLOCK if named_method(declared) == _MXFP8 else None
        case [int(rows), int(cols)] if min(rows, cols) > 0:
            return rows, cols
    raise inconsistent(stored, "`weight_block_size` in its config is not two positive numbers")


def _covered(
    codes: Tensor, scales: Tensor, block: Block | None
) -> Literal["tensor", "channel"] | Block:
    """Returns what each scale covers, which some tensors have otherwise than the config says."""
    # Scripts for Gaudi re-encode blocks as channels, and keep the name and the config.
    if scales.shape in ((codes.rows,), (codes.rows, 1)) and codes.rows > 1:
        return "channel"
    # DeepSeek V4.1's tables are looked up by row, so their rows share no scale.
    is_table = ".embed." in codes.name and scales.shape[:1] == (codes.rows,)
    return (1, block[1]) if block and is_table else block or "tensor"


def _stacked_experts(
    parts: Parts, codes: Tensor, block: Block | None, inputs: InputQuantization
) -> Tensor:
    module, _, name = codes.name.rpartition(".")
    scales, count = parts.take(module, f"{name}_scale_inv"), codes.shape[0]
    if not block and scales.shape[:1] == (count,) and scales.rows * scales.cols == count:
        scales = Reshaped(scales.name, (count, 1, 1), scales)
    if len(scales.shape) != 3 or scales.shape[0] != count:
        raise WrongPartError(scales, f"a grid of scales for each of {count} experts")
    roundings = [inputs] * count
    if parts.has(module, static := f"{name}_activation_scale"):
        table = parts.take(module, static)
        if table.rows * table.cols != count:
            raise WrongPartError(table, f"a float for each of {count} experts")
        numbers = matrices_of(Reshaped(table.name, (count, 1, 1), table))
        roundings = [static_inputs(number_reader(each), inputs.limit) for each in numbers]
    scheme = Fp8(block or "tensor")
    experts = [
        scheme.decode(codes.name, {"codes": own_codes, "scales": own_scales}, rounding)
        for own_codes, own_scales, rounding in zip(
            matrices_of(codes), matrices_of(scales), roundings, strict=True
        )
    ]
    return stacked(codes.name, codes.shape, experts)
