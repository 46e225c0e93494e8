"""The compressed-tensors layout, which vLLM, SGLang and transformers load: its config, and how
its FP8, NVFP4 and MXFP4 weights are read."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.encoding import InputQuantization
from weighbridge.checkpoint.refusals import inconsistent, listed_modules, unsupported
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.families.class_facts import module_names
from weighbridge.families.expressions import match_expressions
from weighbridge.formats.layouts.exclusions import Exclusions
from weighbridge.formats.schemes.fp4 import (
    MXFP4_INPUTS,
    link_fused_groups,
    mxfp4_weight,
    nvfp4_inputs,
    nvfp4_weight,
)
from weighbridge.formats.schemes.fp8 import fp8_weight, largest_code, static_inputs
from weighbridge.formats.schemes.parts import Parts
from weighbridge_kernels.dtypes import E4M3, U8

Scheme = Mapping[str, Any]


def quantization_config(
    stored_as: str,
    weights: Config,
    inputs: Config | None,
    exclusions: Exclusions,
    kv_cache: Config | None = None,
) -> Config:
    floats = {"type": "float", "symmetric": True}
    return {
        "quant_method": "compressed-tensors",
        "format": stored_as,
        # Without this, transformers takes the codes for weights and says nothing.
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {
                # vLLM's head is no Linear, so a quantized one has to be named.
                "targets": ["Linear", "lm_head"] if exclusions.has_quantized_head else ["Linear"],
                "weights": floats | weights | {"dynamic": False},
                "input_activations": inputs and floats | inputs,
            }
        },
        "ignore": exclusions.as_expressions(),
        "kv_cache_scheme": kv_cache and floats | kv_cache,
    }


def declares(stored: Checkpoint, quantization: Scheme) -> Callable[[Sequence[str]], bool]:
    (ignored,) = _named_modules(stored, [listed_modules(stored, quantization, "ignore")])
    scheme_of = _schemes(stored, quantization)
    return lambda names: ignored.isdisjoint(names) and scheme_of(names) is not None


def decode(stored: Checkpoint, quantization: Scheme) -> dict[str, Tensor]:
    if quantization.get("transform_config"):
        raise unsupported(stored, "has weights that compressed-tensors rotated")
    parts, scheme_of = Parts(stored), _schemes(stored, quantization)
    _refuse_uncompressed(stored, quantization)
    limit, names = largest_code(quantization.get("hardware")), module_names(stored)
    for module, codes in [*parts.codes(E4M3), *parts.codes(U8, "weight_packed")]:
        scheme = scheme_of(names(module))
        if scheme is None:
            raise inconsistent(stored, f"{codes.name} is quantized, but no group targets it")
        inputs = _inputs(parts, module, scheme.get("input_activations"), limit)
        for unused in ("weight_zero_point", "input_zero_point"):  # Floats are always symmetric.
            if parts.has(f"{module}.{unused}"):
                parts.take(f"{module}.{unused}")
        parts.put(codes, _weight(parts, module, codes, scheme["weights"], inputs, limit))
    return link_fused_groups(parts.joined())


def _refuse_uncompressed(stored: Checkpoint, quantization: Scheme) -> None:
    has_codes = any(
        t.dtype in (E4M3, U8) and t.name.endswith(("weight", "_packed"))
        for t in stored.tensors.values()
    )
    has_scales = any(name.endswith(".weight_scale") for name in stored.tensors)
    if has_scales and not has_codes and quantization.get("quantization_status") != "compressed":
        raise CheckpointError(
            ErrorCode.UNSUPPORTED_QUANTIZATION,
            f"{stored.uri} was saved uncompressed, with plain weights beside their scales, which "
            "cannot be read; save it with `save_compressed=True`",
        )


def _weight(
    parts: Parts,
    module: str,
    codes: Tensor,
    weights: Scheme,
    inputs: InputQuantization | None,
    limit: float,
) -> Tensor:
    scales = parts.take(f"{module}.weight_scale")
    match weights if codes.dtype == E4M3 else None:
        case {"num_bits": 8, "strategy": "tensor" | "channel" as granularity}:
            return fp8_weight(parts, codes, scales, granularity, inputs, limit)
        case {"num_bits": 8, "strategy": "block", "block_structure": [int(rows), int(cols)]}:
            return fp8_weight(parts, codes, scales, (rows, cols), inputs, limit)
        case {"num_bits": 8, "strategy": "group", "group_size": int(cols)}:
            return fp8_weight(parts, codes, scales, (1, cols), inputs, limit)
    match weights if codes.dtype == U8 else None:
        case {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}:
            divisor = parts.take_number(f"{module}.weight_global_scale")
            return nvfp4_weight(parts, codes, scales, divisor, inputs, inverted=True)
        case {"num_bits": 4, "strategy": "group", "group_size": 32}:
            return mxfp4_weight(parts, codes, scales, inputs)
    raise unsupported(parts.stored, f"stores {codes.name} by the scheme {dict(weights)}")


def _inputs(parts: Parts, module: str, declared: Any, limit: float) -> InputQuantization | None:
    match declared if _is_float(declared) else None:
        case {"num_bits": 8, "dynamic": True, "strategy": "token" | "tensor" as granularity}:
            return InputQuantization(granularity, limit)
        case {"num_bits": 8, "dynamic": True, "strategy": "group", "group_size": int(size)} if (
            size > 0
        ):
            return InputQuantization("group", limit, group_size=size)
        case {"num_bits": 8, "strategy": "tensor"}:
            return static_inputs(parts.take_number(f"{module}.input_scale"), limit)
        case {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}:
            return nvfp4_inputs(parts.take_number(f"{module}.input_global_scale"), inverted=True)
        case {"num_bits": 4, "strategy": "group", "group_size": 32}:
            return MXFP4_INPUTS
    if declared is not None:
        raise unsupported(parts.stored, f"quantizes inputs by the scheme {declared}")
    return None


def _is_float(declared: Any) -> bool:
    return isinstance(declared, dict) and declared.get("type") == "float"


def _schemes(stored: Checkpoint, quantization: Scheme) -> Callable[[Sequence[str]], Scheme | None]:
    """A group that targets a module by name wins over one that targets its class."""
    groups = quantization.get("config_groups")
    if not isinstance(groups, dict) or not groups:
        raise unsupported(stored, "is compressed by compressed-tensors with no `config_groups`")
    all_targets, general = [], None
    for group in groups.values():
        weights = group.get("weights") if isinstance(group, dict) else None
        if not isinstance(weights, dict):
            raise unsupported(stored, "has a compressed-tensors group that quantizes no weights")
        if not _is_float(weights):
            kind = f"{weights.get('type', 'int')}{weights.get('num_bits', '')}".upper()
            raise unsupported(stored, f"holds {kind} weights from compressed-tensors")
        targets = listed_modules(stored, group, "targets")
        all_targets.append(targets)
        general = general or (group if "Linear" in targets else None)
    named = list(zip(_named_modules(stored, all_targets), groups.values(), strict=True))
    return lambda names: next((g for modules, g in named if not modules.isdisjoint(names)), general)


def _named_modules(stored: Checkpoint, lists: Sequence[Sequence[str]]) -> list[set[str]]:
    """For each list, the modules that it names, outright or by a `re:` pattern."""
    expressions = [pattern for listed in lists for pattern in listed if pattern.startswith("re:")]
    try:
        for expression in expressions:
            re.compile(expression.removeprefix("re:"))
    except (re.error, OverflowError) as error:
        raise inconsistent(stored, f"its config holds a wrong expression ({error})") from None
    names = module_names(stored)
    holders = {name.rpartition(".")[0] for name in stored.tensors} if expressions else ()
    modules = {name for module in holders for name in names(module)}
    matched = match_expressions(
        expressions, list(modules), lambda problem: inconsistent(stored, f"its config's {problem}")
    )
    return [set(listed).union(*(matched.get(p, ()) for p in listed)) for listed in lists]
