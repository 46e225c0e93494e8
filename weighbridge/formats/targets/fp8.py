"""The `fp8` target."""

from dataclasses import replace

from weighbridge.checkpoint import Checkpoint
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.targets import Fp8Target
from weighbridge.families.kv_cache import attention_of
from weighbridge.formats.layouts import scale_weight
from weighbridge.formats.layouts.compressed_tensors.layout import CompressedTensors
from weighbridge.formats.layouts.deepseek import DeepSeek
from weighbridge.formats.layouts.layout import WritableLayout
from weighbridge.formats.layouts.modelopt import ModelOpt
from weighbridge.formats.schemes.fp8 import BLOCK, Fp8
from weighbridge.formats.targets.quantizing import Uniform, design_quantized, kept_tensors
from weighbridge.writing.blueprint import Blueprint
from weighbridge_kernels.dtypes import BF16

_LAYOUTS: tuple[WritableLayout[Fp8], ...] = (
    CompressedTensors(),
    DeepSeek(),
    ModelOpt(),
    scale_weight.ScaleWeight(),
)


def design(source: Checkpoint, target: Fp8Target) -> Blueprint:
    if target.kv_cache and not any(map(attention_of, source.tensors.values())):
        raise RequestError(
            ErrorCode.INVALID_REQUEST,
            f"target.kv_cache: {source.uri} has no `self_attn.k_proj`, beside which runtimes look "
            "for these scales; leave the option out",
        )
    granularity = target.granularity or target.default_granularity
    is_for_gaudi = target.hardware != "any" or target.layout == "scale-weight"
    scheme = Fp8(
        covers=BLOCK if granularity == "block" else granularity,
        hardware=target.hardware,
        activations=target.activations,
        weight_backoff=target.weight_backoff or (scale_weight.BACKOFF if is_for_gaudi else 1),
        input_backoff=target.input_backoff or (scale_weight.INPUT_BACKOFF if is_for_gaudi else 1),
        power_of_two=target.power_of_two_scales,
        has_kv_scales=target.kv_cache,
    )
    if target.layout == "scale-weight":
        # Nothing that reads this layout fuses layers, so each has a scale of its own.
        scheme = replace(scheme, scale_dtype=BF16, is_shared=False)
    layout = next(each for each in _LAYOUTS if each.name == target.layout)
    return design_quantized(
        source, target, layout, Uniform(scheme, kept_tensors(source, target, layout))
    )
