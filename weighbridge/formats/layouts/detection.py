"""Joins a quantized checkpoint's codes and scales into tensors that read as floats."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.config import split_quantization
from weighbridge.checkpoint.refusals import inconsistent, unsupported
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.finding_codes import Cause, FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.class_facts import facts_of, module_names
from weighbridge.families.roles import Role, module_of, role_of, roles_of

# By `quant_method`. Each has `decode(stored, quantization_config) -> dict[str, Tensor]`, and
# `declares(stored, quantization_config)` if its config says which modules are quantized.
# The function that `declares` returns takes all the names by which loaders know one module.
_DECODERS = {
    "compressed-tensors": "weighbridge.formats.layouts.compressed_tensors",
    "fp8": "weighbridge.formats.layouts.deepseek",
    "gguf-blocks": "weighbridge.formats.layouts.gguf_blocks",
    "modelopt": "weighbridge.formats.layouts.modelopt",
    "scale-weight": "weighbridge.formats.layouts.scale_weight",
}
_NAMES = {"gptq": "GPTQ", "awq": "AWQ"}
# Tensors that tell of a method where the config does not, the surest first.
_TELLTALES = (
    ((".scale_weight",), "scale-weight"),
    ((".qweight_type",), "gguf-blocks"),
    ((".g_idx",), "gptq"),
    ((".qzeros",), "GPTQ or AWQ"),
    ((".absmax", ".SCB"), "bitsandbytes"),
    ((".biases",), "MLX"),
)
_ADAPTER = re.compile(r"\.lora[_.](A|B|down|up|embedding_[AB])\b")
_KV_SCALES = tuple(
    f".{of}_{what}" for of in ("k", "v", "kv", "q") for what in ("scale", "zero_point")
)
_KV_SCALE = re.compile(r".*\blayers\.(\d+)\..*\b([kv])_scale")
_SCALES = re.compile(r".*\.(weight_(packed|scale|scale_2|scale_inv|global_scale))")

_QUANTIZED_PART = re.compile(r"scales?(_\w+)?$|zero|absmax|qweight|codebook|quant_state|\.biases$")


def decode_layout(stored: Checkpoint, declared_beside: Config | None = None) -> Checkpoint:
    """`declared_beside` counts where config.json has no `quantization_config`."""
    _refuse_adapter(stored)
    config, quantization = _split_config(stored)
    quantization = quantization or declared_beside or {}
    checkpoint = replace(stored, config=config)
    if method := _method(stored, quantization):
        if method not in _DECODERS:
            _refuse_leftover_config(stored, method)
            raise unsupported(stored, f"is quantized with {_NAMES.get(method, method)}")
        checkpoint = replace(_decode(checkpoint, method, quantization), undecoded=stored)
    for name, tensor in checkpoint.tensors.items():
        is_integer_matrix = tensor.dtype.kind in "iu" and len(tensor.shape) == 2
        if tensor.dtype.name.startswith("float8") or (
            is_integer_matrix and name.endswith(".weight")
        ):
            raise inconsistent(stored, f"{name} is {tensor.dtype} with no declared scale")
    if stray := next(filter(_SCALES.fullmatch, checkpoint.tensors), None):
        raise inconsistent(stored, f"{stray} belongs to no quantized weight that is declared")
    return checkpoint


def _refuse_adapter(stored: Checkpoint) -> None:
    count = sum("lora" in name and bool(_ADAPTER.search(name)) for name in stored.tensors)
    if count and (2 * count >= len(stored.tensors) or "adapter_config.json" in stored.side_files):
        raise CheckpointError(
            ErrorCode.ADAPTER,
            f"{stored.uri} is a LoRA adapter, not a model; merge it into its base model (PEFT's "
            "`merge_and_unload`), and convert the result",
        )


def _refuse_leftover_config(stored: Checkpoint, method: str) -> None:
    """Scripts that merge or dequantize a model often keep the config of its quantized base."""
    is_plain = all(t.is_float or len(t.shape) < 2 or t.rows == 1 for t in stored.tensors.values())
    if is_plain and not any(_QUANTIZED_PART.search(name) for name in stored.tensors):
        raise CheckpointError(
            ErrorCode.INCONSISTENT_CHECKPOINT,
            f"{stored.uri} holds only plain weights, but `quantization_config` in its config.json "
            f"says {_NAMES.get(method, method)}; if they were merged or dequantized, delete that "
            "entry",
        )


def _split_config(stored: Checkpoint) -> tuple[Config | None, Config]:
    """The model's own settings, and those that say how it is stored."""
    if stored.config is None:
        return None, {}
    config, quantization = split_quantization(stored.config)
    if not isinstance(quantization, dict):
        raise inconsistent(stored, "`quantization_config` in config.json is not an object")
    return config, quantization


def _method(stored: Checkpoint, quantization: Config) -> str | None:
    if named := quantization.get("quant_method") or quantization.get("layout"):
        return "modelopt" if str(named).startswith("modelopt") else str(named)
    if "quant_algo" in quantization:
        return "modelopt"
    for endings, method in _TELLTALES:
        # Neural Compressor's own layout has these names too, but transposes its weights.
        if not (quantization and method in _DECODERS) and any(
            name.endswith(endings) for name in stored.tensors
        ):
            return method
    return "an unnamed method" if quantization else None


def _decode(stored: Checkpoint, method: str, quantization: Mapping[str, Any]) -> Checkpoint:
    layout = import_module(_DECODERS[method])
    tensors = layout.decode(stored, quantization)
    findings = list(stored.findings)
    kv_scales = {name: tensors.pop(name) for name in list(tensors) if name.endswith(_KV_SCALES)}
    if kv_scales:
        message = (
            f"The source's {len(kv_scales)} KV-cache scales, such as {min(kv_scales)}, are not "
            "carried over; `kv_cache` in the `fp8` target measures new ones."
        )
        findings.append(finding("info", FindingCode.KV_SCALES_DROPPED, message))
    is_quantized = any(tensor.encoding.quantized for tensor in tensors.values())
    decoded = replace(stored, format=method if is_quantized else stored.format, tensors=tensors)
    if hasattr(layout, "declares"):
        findings += _mismatches(decoded, layout.declares(stored, quantization), method)
    by_layer = {
        (int(found[1]), found[2]): scale
        for name, scale in kv_scales.items()
        if (found := _KV_SCALE.fullmatch(name)) and scale.is_float and scale.rows * scale.cols == 1
    }
    return replace(decoded, findings=findings, kv_scales=by_layer)


def _mismatches(
    checkpoint: Checkpoint, declares: Callable[[Sequence[str]], bool], method: str
) -> list[Finding]:
    """These are harmless in a source, whose tensors say what they are, but not to a runtime."""
    facts, names = facts_of(checkpoint), module_names(checkpoint)

    def needs_exclusion(tensor: Tensor, role: Role) -> bool:
        return not {role, role_of(tensor)} & {Role.EMBEDDING, Role.OTHER, Role.STEM}

    def is_passed_over(name: str, quantized: bool) -> bool:
        # compressed-tensors targets layers by their class, and most routers are no linear layers.
        is_by_class = method == "compressed-tensors" and not quantized
        return bool(facts and is_by_class and not facts.may_be_linear(name))

    wrong = [
        (name, quantized)
        for name, role in roles_of(checkpoint).items()
        if name.endswith(".weight")
        if (quantized := checkpoint.tensors[name].encoding.quantized)
        or needs_exclusion(checkpoint.tensors[name], role)
        if declares(names(module_of(name))) != quantized
    ]
    if not wrong:
        return []
    grave = [each for each in wrong if not is_passed_over(*each)]
    wrong, cause = (grave, None) if grave else (wrong, Cause.NOT_LINEAR)
    name, quantized = wrong[0]
    fact = (
        "quantized, but the config excludes it" if quantized else "neither quantized nor excluded"
    )
    message = (
        f"In {checkpoint.uri}, {name} is {fact} ({len(wrong)} layers disagree with the config)."
    )
    return [finding("info", FindingCode.CONFIG_MISMATCH, message, name, cause=cause)]
