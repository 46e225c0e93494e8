"""NVIDIA ModelOpt's layout, which TensorRT-LLM, vLLM and SGLang load: its two configs, and how
its FP8 and NVFP4 weights are read."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import translate
from typing import Any

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.encoding import InputQuantization
from weighbridge.checkpoint.json_files import fixed_json, read_json_object
from weighbridge.checkpoint.refusals import listed_modules, unsupported
from weighbridge.formats.containers.safetensors.writer import Documents
from weighbridge.formats.layouts.exclusions import Exclusions
from weighbridge.formats.schemes.fp4 import link_fused_groups, nvfp4_inputs, nvfp4_weight
from weighbridge.formats.schemes.fp8 import fp8_weight, largest_code, static_inputs
from weighbridge.formats.schemes.parts import Parts
from weighbridge.storage.snapshot import Snapshot
from weighbridge_kernels.dtypes import E4M3, U8

_SIDE_CONFIG = "hf_quant_config.json"
# Loaders tell the layout by this name, and its revision by the version.
_PRODUCER = {"name": "modelopt", "version": "0.47.0"}
_PER_TOKEN = "FP8_PER_CHANNEL_PER_TOKEN"
_ALGORITHMS = ("FP8", _PER_TOKEN, "NVFP4", "W4A16_NVFP4")


def quantization_config(
    algorithm: str, scheme: Config, exclusions: Exclusions, kv_cache: bool = False
) -> Config:
    scheme = {"dynamic": False, "type": "float"} | scheme
    group = {"targets": ["Linear"], "weights": scheme}
    if not algorithm.startswith("W4A16"):
        group["input_activations"] = scheme
    return {
        "quant_method": "modelopt",
        "quant_algo": algorithm,
        "ignore": exclusions.as_globs(),
        "producer": _PRODUCER,
        "config_groups": {"group_0": group},
        **({"kv_cache_scheme": scheme} if kv_cache else {}),
    }


def documents(declared: Config) -> Documents:
    weights = declared["config_groups"]["group_0"]["weights"]
    quantization = {
        "quant_algo": declared["quant_algo"],
        "kv_cache_quant_algo": "FP8" if "kv_cache_scheme" in declared else None,
        **({"group_size": weights["group_size"]} if "group_size" in weights else {}),
        "exclude_modules": declared["ignore"],
    }
    return {_SIDE_CONFIG: fixed_json({"producer": _PRODUCER, "quantization": quantization})}


def declared_beside(snapshot: Snapshot) -> Config | None:
    """Early exports say nothing in config.json."""
    file = snapshot.files.get(_SIDE_CONFIG)
    return read_json_object(file) | {"quant_method": "modelopt"} if file else None


def _settings(quantization: Mapping[str, Any]) -> Mapping[str, Any]:
    inner = quantization.get("quantization")
    return inner if isinstance(inner, dict) else quantization


def declares(
    stored: Checkpoint, quantization: Mapping[str, Any]
) -> Callable[[Sequence[str]], bool]:
    settings = _settings(quantization)
    if isinstance(layers := settings.get("quantized_layers"), dict):
        return lambda names: any(name in layers for name in names)
    patterns = listed_modules(stored, settings, "exclude_modules", "ignore")
    listed = set(patterns)
    globs = re.compile("|".join(translate(p) for p in patterns if "*" in p) or "(?!)")
    return lambda names: listed.isdisjoint(names) and not any(map(globs.match, names))


def decode(stored: Checkpoint, quantization: Mapping[str, Any]) -> dict[str, Tensor]:
    settings = _settings(quantization)
    layers = settings.get("quantized_layers")
    for each in layers.values() if isinstance(layers, dict) else [settings]:
        algorithm = str(each.get("quant_algo") if isinstance(each, dict) else each).upper()
        if algorithm not in _ALGORITHMS:
            raise unsupported(stored, f"is quantized with ModelOpt's {algorithm}")
    if scaled := next((name for name in stored.tensors if name.endswith(".pre_quant_scale")), None):
        raise unsupported(stored, f"has inputs that AWQ rescaled, by {scaled}")
    algorithm = str(settings.get("quant_algo")).upper()
    parts, limit = Parts(stored), largest_code(quantization.get("hardware"))

    def input_scale(module: str, required: bool) -> Callable[[], float] | None:
        name = f"{module}.input_scale"
        return parts.take_number(name) if required or parts.has(name) else None

    for module, codes in parts.codes(E4M3):
        scales = parts.take(f"{module}.weight_scale")
        scale = input_scale(module, required=algorithm == "FP8")
        inputs = static_inputs(scale, limit) if scale else InputQuantization("token")
        is_single = math.prod(scales.shape) == 1
        parts.put(
            codes,
            fp8_weight(parts, codes, scales, "tensor" if is_single else "channel", inputs, limit),
        )
    for module, codes in parts.codes(U8):
        scales = parts.take(f"{module}.weight_scale")
        factor = parts.take_number(f"{module}.weight_scale_2")
        scale = input_scale(module, required=algorithm == "NVFP4")
        fp4_inputs = nvfp4_inputs(scale) if scale and algorithm != "W4A16_NVFP4" else None
        parts.put(codes, nvfp4_weight(parts, codes, scales, factor, fp4_inputs))
    return link_fused_groups(parts.joined())
