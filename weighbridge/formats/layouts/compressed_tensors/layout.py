"""The compressed-tensors layout, which vLLM, SGLang and transformers load."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.checkpoint import FormatRules
from weighbridge.checkpoint.encoding import InputQuantization
from weighbridge.checkpoint.refusals import contradicted, unsupported
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.families.class_facts import module_names
from weighbridge.formats.layouts.compressed_tensors import floats, integers
from weighbridge.formats.layouts.compressed_tensors.compressor import NUMBER_SHAPE, Compressor
from weighbridge.formats.layouts.compressed_tensors.faults import loading_faults
from weighbridge.formats.layouts.compressed_tensors.groups import (
    group_finder,
    quantized_modules,
    targets_of,
)
from weighbridge.formats.layouts.layout import Declares, Outline, WritableLayout
from weighbridge.formats.layouts.parts import Parts
from weighbridge.formats.schemes.fp4_tensors import linked_in_groups
from weighbridge.formats.schemes.fp8 import KV_ROUNDING, Fp8
from weighbridge.formats.schemes.scheme import Scheme
from weighbridge.writing.stored import StoredTensor

COMPRESSORS: tuple[Compressor[Any], ...] = (
    floats.Fp8Compressor(),
    floats.Nvfp4Compressor(),
    floats.Mxfp4Compressor(),
    integers.IntegerCompressor(),
)
# vLLM's head is no Linear, so a quantized one has to be named, under any prefix that it gives it.
_HEAD = r"re:(.*\.)?lm_head$"
_BY_SCHEME = {compressor.scheme_type: compressor for compressor in COMPRESSORS}
_CODES = {kind for compressor in COMPRESSORS for kind in compressor.codes}


class CompressedTensors(WritableLayout[Scheme]):
    method = name = "compressed-tensors"
    rules = FormatRules(
        "quantized", blends_gates=True, kv_rounding=KV_ROUNDING, faults=loading_faults
    )
    targets_classes = True

    def read(self, stored: Checkpoint, declared: Config) -> Iterable[Tensor]:
        if declared.get("transform_config"):
            raise unsupported(stored, "has weights that compressed-tensors rotated")
        parts, group_of, names = Parts(stored), group_finder(stored, declared), module_names(stored)
        schemes = {
            id(g): _read_scheme(stored, g, declared) for g in declared["config_groups"].values()
        }
        _refuse_uncompressed(parts, declared)
        for module, codes in parts.codes(_CODES):
            if (group := group_of(names(module))) is None:
                raise contradicted(stored, codes, "is quantized, but no group targets it")
            compressor = _BY_SCHEME[type(scheme := schemes[id(group)])]
            if (codes.dtype, codes.name.rpartition(".")[2]) not in compressor.codes:
                problem = f"is {codes.dtype}, but its group in config.json says {_summary(group)}"
                raise contradicted(stored, codes, problem)
            inputs = _read_inputs(parts, module, group.get("input_activations"), declared)
            parts.put(codes, compressor.read(parts, codes, scheme, inputs))
        return linked_in_groups(parts.tensors())

    def declares(self, stored: Checkpoint, declared: Config) -> Declares:
        return quantized_modules(stored, declared)

    def store(self, weight: Tensor, group: Sequence[Tensor], scheme: Scheme) -> list[StoredTensor]:
        return _BY_SCHEME[type(scheme)].store(weight, group, scheme)

    def store_beside(self, tensor: Tensor, scheme: Scheme) -> list[StoredTensor]:
        scales = scheme.encode_kv_scales(tensor) if isinstance(scheme, Fp8) else {}
        return [
            scale._replace(shape=NUMBER_SHAPE).named(f"{attention}.{part}_scale")
            for (attention, part), scale in scales.items()
        ]

    def declare(self, outline: Outline[Scheme]) -> Config:
        declared = [_BY_SCHEME[type(scheme)].declare(scheme) for scheme, _ in outline.schemes]
        groups: list[Config] = [
            {"weights": each.weights | {"dynamic": False}, "input_activations": each.inputs}
            for each in declared
        ]
        if len(groups) == 1:
            targets = ["Linear", _HEAD] if outline.exclusions.has_quantized_head else ["Linear"]
            groups = [{"targets": targets, **groups[0]}]
        else:
            groups = [
                {"targets": targets_of(outline.source, weights), **group, "format": each.format}
                for group, each, (_, weights) in zip(groups, declared, outline.schemes, strict=True)
            ]
        formats = {each.format for each in declared}
        return {
            "quant_method": self.method,
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            # Without this, transformers takes the codes for weights and says nothing.
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": outline.exclusions.as_expressions(),
            "kv_cache_scheme": declared[0].kv_cache,
            **declared[0].more,
        }


def _summary(group: Config) -> str:
    weights = group["weights"]
    kind = f"{weights.get('type', 'int')}{weights.get('num_bits', '')}".upper()
    size = f" of {weights['group_size']}" if weights.get("group_size") else ""
    return f"{kind} weights by {weights.get('strategy')}{size}"


def _read_scheme(stored: Checkpoint, group: Config, declared: Config) -> Scheme:
    for compressor in COMPRESSORS:
        if scheme := compressor.read_scheme(group["weights"], declared):
            return cast(Scheme, scheme)
    raise unsupported(stored, f"holds compressed-tensors' {_summary(group)}")


def _read_inputs(
    parts: Parts, module: str, inputs: Any, declared: Config
) -> InputQuantization | None:
    compressors = COMPRESSORS if isinstance(inputs, dict) else ()
    readings = (each.read_inputs(inputs, declared, parts, module) for each in compressors)
    found = next(filter(None, readings), None)
    if inputs is not None and found is None:
        raise unsupported(parts.stored, f"quantizes inputs by the scheme {inputs}")
    if parts.has(module, "input_zero_point"):  # Calibration leaves these with symmetric inputs too.
        parts.take(module, "input_zero_point")
    return found


def _refuse_uncompressed(parts: Parts, declared: Config) -> None:
    has_scales = any(name.endswith(".weight_scale") for name in parts.stored.tensors)
    is_compressed = declared.get("quantization_status") == "compressed"
    if has_scales and not is_compressed and not any(parts.codes(_CODES)):
        raise CheckpointError(
            ErrorCode.UNSUPPORTED_QUANTIZATION,
            f"{parts.stored.uri} was saved uncompressed, with plain weights beside their scales, "
            "which cannot be read; save it with `save_compressed=True`",
        )
