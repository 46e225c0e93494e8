"""FP8 in the compressed-tensors layout, which vLLM, SGLang and transformers load."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from weighbridge.checkpoint import Checkpoint, Config
from weighbridge.encoding import InputQuantization
from weighbridge.families.roles import Role, module_of, role_of
from weighbridge.formats.fp8.quantizer import per_channel, per_tensor
from weighbridge.formats.fp8.tensor import Fp8Tensor, fp8_encoding, is_fp8
from weighbridge.formats.layouts import inconsistent, unsupported
from weighbridge.formats.safetensors.writer import Documents
from weighbridge.formats.stored import StoredTensor
from weighbridge.request import Fp8Target
from weighbridge.tensor import Tensor
from weighbridge_kernels import fp8
from weighbridge_kernels.dtypes import F32

QUANTIZES_HEAD = False
DOCUMENTS: Documents = {}
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}


def _scale_name(weight: Tensor) -> str:
    return f"{module_of(weight.name)}.weight_scale"


def store(weight: Tensor, group: Sequence[Tensor], target: Fp8Target) -> list[StoredTensor]:
    limit = fp8.E4M3_MAX * (target.weight_backoff or 1)
    if target.granularity == "tensor":
        # Shape [1]: transformers refuses [].
        return per_tensor(weight, group, limit, _scale_name(weight), F32, (1,))
    return per_channel(weight, limit, _scale_name(weight))


def quantization_config(target: Fp8Target, unquantized: list[str]) -> Config:
    inputs = _FP8 | {"strategy": "token", "dynamic": True}
    targets = ["Linear", "lm_head"] if "lm_head" not in unquantized else ["Linear"]
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        # Without this, transformers takes the codes for weights and says nothing.
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {
                # vLLM's head is no Linear, so a quantized one has to be named.
                "targets": targets,
                "weights": _FP8 | {"strategy": target.granularity or "channel", "dynamic": False},
                "input_activations": inputs if target.activations == "dynamic" else None,
            }
        },
        "ignore": unquantized,
        "kv_cache_scheme": None,
    }


def decode(stored: Checkpoint, quantization: Mapping[str, Any]) -> dict[str, Tensor]:
    granularity, inputs = _read_scheme(stored, quantization)
    is_ignored = _matcher(stored, quantization.get("ignore") or [])
    encoding = fp8_encoding(granularity, inputs)
    tensors = dict(stored.tensors)
    for name, weight in stored.tensors.items():
        ignored = is_ignored(module_of(name))
        if not is_fp8(weight):
            if role_of(weight) in (Role.LINEAR, Role.HEAD) and not ignored:
                raise inconsistent(stored, f"{name} is not quantized, and not in `ignore` either")
            continue
        scales = tensors.pop(_scale_name(weight), None)
        count = weight.rows if granularity == "channel" else 1
        if ignored:
            raise inconsistent(stored, f"{name} is quantized, but `ignore` names it")
        if scales is None or not scales.is_float or math.prod(scales.shape) != count:
            raise inconsistent(stored, f"{name} needs a weight_scale of {count} floats")
        tensors[name] = Fp8Tensor(weight, scales, (weight.rows // count, weight.cols), encoding)
    return tensors


def _read_scheme(
    stored: Checkpoint, quantization: Mapping[str, Any]
) -> tuple[str, InputQuantization | None]:
    groups = quantization.get("config_groups")
    match list(groups.values()) if isinstance(groups, dict) else None:
        case [{"weights": {"type": "float", "num_bits": 8, "strategy": strategy}} as group] if (
            strategy in ("channel", "tensor") and not quantization.get("kv_cache_scheme")
        ):
            match group.get("input_activations"):
                case None:
                    return strategy, None
                case {"type": "float", "num_bits": 8, "dynamic": True, "strategy": "token"}:
                    return strategy, InputQuantization("token")
    raise unsupported(stored, "has a compressed-tensors scheme other than dynamic FP8")


def _matcher(stored: Checkpoint, patterns: Sequence[str]) -> Callable[[str], bool]:
    try:
        names = set(patterns)
        expressions = [re.compile(p[3:]) for p in patterns if p.startswith("re:")]
    except (re.error, TypeError, AttributeError) as error:
        raise inconsistent(stored, f"`ignore` is no list of patterns ({error})") from None
    return lambda module: module in names or any(e.match(module) for e in expressions)
