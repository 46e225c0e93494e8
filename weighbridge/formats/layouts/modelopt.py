"""NVIDIA ModelOpt's layout of FP8 and NVFP4, which TensorRT-LLM, vLLM and SGLang load."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import translate

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.checkpoint import FormatRules
from weighbridge.checkpoint.encoding import InputQuantization
from weighbridge.checkpoint.json_files import fixed_json, read_json_object
from weighbridge.checkpoint.refusals import listed_modules, unsupported
from weighbridge.families.fusion import layer_name
from weighbridge.formats.layouts.layout import Declares, Outline, WritableLayout, named_method
from weighbridge.formats.layouts.parts import Names, Parts, store_parts
from weighbridge.formats.layouts.runtime_faults import fusing_faults
from weighbridge.formats.schemes.fp4 import Nvfp4, nvfp4_inputs
from weighbridge.formats.schemes.fp4_tensors import linked_in_groups
from weighbridge.formats.schemes.fp8 import (
    KV_ROUNDING,
    MX_BLOCK,
    MXFP8_INPUTS,
    Fp8,
    largest_code,
    static_inputs,
)
from weighbridge.storage.files import File
from weighbridge.writing.blueprint import SmallFiles
from weighbridge.writing.stored import StoredTensor
from weighbridge_kernels.dtypes import E4M3, E8M0, U8

_SIDE_CONFIG = "hf_quant_config.json"
# Loaders tell the layout by this name, and its revision by the version.
_PRODUCER = {"name": "modelopt", "version": "0.47.0"}
_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "NVFP4", "W4A16_NVFP4")
_NAMES: Names = {
    "codes": "weight",
    "scales": "weight_scale",
    "global_scale": "weight_scale_2",
    "input_scale": "input_scale",
}


class ModelOpt(WritableLayout[Fp8 | Nvfp4]):
    method = name = "modelopt"
    rules = FormatRules("none", kv_rounding=KV_ROUNDING, faults=fusing_faults)

    def is_named_by(self, declared: Config) -> bool:
        method = named_method(declared)
        return method.startswith(self.method) if method else "quant_algo" in declared

    def declared_beside(self, stored: Checkpoint, files: Mapping[str, File]) -> Config | None:
        file = files.get(_SIDE_CONFIG)
        return read_json_object(file) | {"quant_method": self.method} if file else None

    def read(self, stored: Checkpoint, declared: Config) -> Iterable[Tensor]:
        settings, parts, hardware = _settings(declared), Parts(stored), declared.get("hardware")
        _require_known(stored, settings)
        algorithm = str(settings.get("quant_algo")).upper()

        def input_scale(module: str, is_required: bool) -> Callable[[], float] | None:
            is_there = is_required or parts.has(module, "input_scale")
            return parts.take_number(module, "input_scale") if is_there else None

        for module, codes in parts.codes([(E4M3, "weight")]):
            scales, scale = (
                parts.take(module, "weight_scale"),
                input_scale(module, algorithm == "FP8"),
            )
            inputs = (
                static_inputs(scale, largest_code(hardware))
                if scale
                else InputQuantization("token")
            )
            scheme = Fp8("tensor" if math.prod(scales.shape) == 1 else "channel", hardware)
            if scales.dtype in (U8, E8M0):
                scheme, inputs = Fp8(MX_BLOCK, hardware), MXFP8_INPUTS
            parts.put(codes, scheme.decode(codes.name, {"codes": codes, "scales": scales}, inputs))
        for module, codes in parts.codes([(U8, "weight")]):
            scale = input_scale(module, algorithm == "NVFP4")
            fp4_inputs = nvfp4_inputs(scale) if scale and algorithm != "W4A16_NVFP4" else None
            parts.put(codes, parts.decode(codes, Nvfp4(), _NAMES, fp4_inputs))
        return linked_in_groups(parts.tensors())

    def declares(self, stored: Checkpoint, declared: Config) -> Declares:
        settings = _settings(declared)
        if isinstance(layers := settings.get("quantized_layers"), dict):
            return lambda names: any(name in layers for name in names)
        patterns = listed_modules(stored, settings, "exclude_modules", "ignore")
        listed = set(patterns)
        globs = re.compile("|".join(translate(p) for p in patterns if "*" in p) or "(?!)")
        return lambda names: listed.isdisjoint(names) and not any(map(globs.match, names))

    def store(
        self, weight: Tensor, group: Sequence[Tensor], scheme: Fp8 | Nvfp4
    ) -> list[StoredTensor]:
        return store_parts(weight, scheme.encode(weight, group), _NAMES)

    def store_beside(self, tensor: Tensor, scheme: Fp8 | Nvfp4) -> list[StoredTensor]:
        scales = scheme.encode_kv_scales(tensor) if isinstance(scheme, Fp8) else {}
        is_fused = layer_name(tensor) == "qkv_proj"
        return [
            scale.named(f"{attention}.{'qkv' if is_fused else part}_proj.{part}_scale")
            for (attention, part), scale in scales.items()
        ]

    def declare(self, outline: Outline[Fp8 | Nvfp4]) -> Config:
        scheme = outline.scheme
        floats: Config = {"dynamic": False, "type": "float"}
        if isinstance(scheme, Fp8):
            algorithm, floats = "FP8", floats | {"num_bits": 8}
            more = (
                {"kv_cache_scheme": floats} if scheme.has_kv_scales else {}
            ) | scheme.hardware_entry
        else:
            algorithm = "NVFP4" if scheme.has_static_inputs else "W4A16_NVFP4"
            floats, more = floats | {"num_bits": 4, "group_size": scheme.block[1]}, {}
        inputs = {} if algorithm == "W4A16_NVFP4" else {"input_activations": floats}
        return {
            "quant_method": self.method,
            "quant_algo": algorithm,
            "ignore": outline.exclusions.as_globs(),
            "producer": _PRODUCER,
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": floats, **inputs}},
            **more,
        }

    def small_files(self, declared: Config) -> SmallFiles:
        weights = declared["config_groups"]["group_0"]["weights"]
        quantization = {
            "quant_algo": declared["quant_algo"],
            "kv_cache_quant_algo": "FP8" if "kv_cache_scheme" in declared else None,
            **({"group_size": weights["group_size"]} if "group_size" in weights else {}),
            "exclude_modules": declared["ignore"],
        }
        return {_SIDE_CONFIG: fixed_json({"producer": _PRODUCER, "quantization": quantization})}


def _settings(declared: Config) -> Config:
    inner = declared.get("quantization")
    settings = inner if isinstance(inner, dict) else declared
    is_named = named_method(declared) == "modelopt_mxfp8"
    return {"quant_algo": "MXFP8", **settings} if is_named else settings


def _require_known(stored: Checkpoint, settings: Config) -> None:
    layers = settings.get("quantized_layers")
    for each in layers.values() if isinstance(layers, dict) else [settings]:
        algorithm = str(each.get("quant_algo") if isinstance(each, dict) else each).upper()
        if algorithm not in _ALGORITHMS:
            raise unsupported(stored, f"is quantized with ModelOpt's {algorithm}")
    if scaled := next((name for name in stored.tensors if name.endswith(".pre_quant_scale")), None):
        raise unsupported(stored, f"has inputs that AWQ rescaled, by {scaled}")
