"""FP8 in blocks as DeepSeek ships it, which transformers, vLLM and SGLang call `fp8`."""

import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import translate
from typing import Any

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.encoding import InputQuantization
from weighbridge.checkpoint.refusals import inconsistent, listed_modules, unsupported
from weighbridge.checkpoint.views import matrices_of, stacked
from weighbridge.formats.schemes.fp8 import fp8_weight, largest_code, static_inputs
from weighbridge.formats.schemes.fp8_rounding import BLOCK
from weighbridge.formats.schemes.parts import Parts
from weighbridge_kernels.blocks import Block
from weighbridge_kernels.dtypes import E4M3

# Despite the name, codes are multiplied by it.
SCALE_NAME = "weight_scale_inv"
_SCALE_NAMES = (SCALE_NAME, "weight_scale", "scale", "qscale_weight")
_INPUT_SCALE_NAMES = ("input_scale", "activation_scale", "qscale_act")


def block_config(unquantized: list[str], power_of_two: bool = False) -> Config:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(BLOCK),
        **({"scale_fmt": "ue8m0"} if power_of_two else {}),
        "modules_to_not_convert": unquantized,
    }


def declares(
    stored: Checkpoint, quantization: Mapping[str, Any]
) -> Callable[[Sequence[str]], bool]:
    """An entry excludes each module whose name holds it between dots, or that it matches."""
    listed = set(listed_modules(stored, quantization, "modules_to_not_convert", "ignored_layers"))
    # Without a list, as in DeepSeek's own config, runtimes still leave these alone.
    listed = listed or {"lm_head", "gate", "eh_proj", "shared_head", "weights_proj"}

    last_words = {entry.rpartition(".")[2] for entry in listed}

    def is_declared(module: str) -> bool:
        words = module.split(".")
        stops = [stop for stop, word in enumerate(words, 1) if word in last_words]
        spans = ((start, stop) for stop in stops for start in range(stop))
        return listed.isdisjoint(".".join(words[start:stop]) for start, stop in spans)

    # transformers reads entries as expressions, and people write them with `*` for any part.
    globs = [translate(f"{entry.replace('.*', '*')}*") for entry in listed if "*" in entry]
    matches = re.compile("|".join(globs) or "(?!)").match
    return lambda names: all(is_declared(name) and not matches(name) for name in names)


def decode(stored: Checkpoint, quantization: Mapping[str, Any]) -> dict[str, Tensor]:
    if "fp4" in (stored.setting("expert_dtype"), quantization.get("expert_dtype")):
        raise unsupported(stored, "holds FP4 experts in DeepSeek's packing")
    parts, block = Parts(stored), _block(stored, quantization)
    limit = largest_code(quantization.get("hardware"))
    dynamic = InputQuantization(
        "group" if block else "token",
        limit,
        scale_dtype="e8m0" if quantization.get("scale_fmt") == "ue8m0" else "float32",
        group_size=(block or BLOCK)[1],
    )
    inputs = None if quantization.get("activation_scheme") == "none" else dynamic
    for module, codes in parts.codes(E4M3):
        scales = parts.take(*(f"{module}.{name}" for name in _SCALE_NAMES))
        if quantization.get("activation_scheme") == "static":
            scale = parts.take_number(*(f"{module}.{name}" for name in _INPUT_SCALE_NAMES))
            inputs = static_inputs(scale, limit)
        # Scripts for Gaudi re-encode blocks as channels, and keep the name and the config.
        if scales.shape in ((codes.rows,), (codes.rows, 1)) and codes.rows > 1:
            parts.put(codes, fp8_weight(parts, codes, scales, "channel", inputs, limit))
        else:
            parts.put(codes, fp8_weight(parts, codes, scales, block or "tensor", inputs, limit))
    for stack in stored.tensors.values():
        if block and stack.dtype == E4M3 and len(stack.shape) == 3 and 0 not in stack.shape:
            parts.put(stack, _stacked_experts(parts, stack, block, dynamic))
    return parts.joined()


def _block(stored: Checkpoint, quantization: Mapping[str, Any]) -> Block | None:
    match quantization.get("weight_block_size"):
        case None:
            return None
        case [int(rows), int(cols)] if min(rows, cols) > 0:
            return rows, cols
    raise inconsistent(stored, "`weight_block_size` in its config is not two positive numbers")


def _stacked_experts(
    parts: Parts, codes: Tensor, block: Block, inputs: InputQuantization
) -> Tensor:
    scales = parts.take(f"{codes.name}_scale_inv")
    if len(scales.shape) != 3 or scales.shape[0] != codes.shape[0]:
        raise parts.wrong(scales, f"a grid of scales for each of {codes.shape[0]} experts")

    pairs = zip(matrices_of(codes), matrices_of(scales), strict=True)
    experts = [fp8_weight(parts, *pair, block, inputs) for pair in pairs]
    return stacked(codes.name, codes.shape, experts)
