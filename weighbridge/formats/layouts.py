"""Joins a quantized checkpoint's codes and scales into tensors that read as floats."""

from dataclasses import replace
from importlib import import_module

from weighbridge.checkpoint import Checkpoint
from weighbridge.errors import CheckpointError

# By `quant_method`. Each has `decode(stored, quantization_config) -> dict[str, Tensor]`.
_DECODERS = {
    "compressed-tensors": "weighbridge.formats.fp8.compressed_tensors",
    "fp8": "weighbridge.formats.fp8.deepseek",
    "scale-weight": "weighbridge.formats.fp8.scale_weight",
}


def decode_layout(stored: Checkpoint) -> Checkpoint:
    config = dict(stored.config or {})
    quantization = config.pop("quantization_config", None) or {}
    if not isinstance(quantization, dict):
        raise inconsistent(stored, "`quantization_config` in config.json is not an object")
    method = quantization.get("quant_method") or quantization.get("layout")
    if not quantization and any(name.endswith(".scale_weight") for name in stored.tensors):
        method = "scale-weight"
    checkpoint = replace(stored, config=None if stored.config is None else config)
    if method or quantization:
        if str(method) not in _DECODERS:
            raise unsupported(stored, f"is quantized with {method or 'an unnamed method'}")
        tensors = import_module(_DECODERS[str(method)]).decode(checkpoint, quantization)
        checkpoint = replace(checkpoint, format=str(method), tensors=tensors)
    for tensor in checkpoint.tensors.values():
        if tensor.dtype.name.startswith("float8"):
            raise inconsistent(stored, f"{tensor.name} is {tensor.dtype} with no declared scale")
    return checkpoint


def unsupported(stored: Checkpoint, what: str) -> CheckpointError:
    return CheckpointError(
        "unsupported_quantization",
        f"{stored.uri} {what}, which cannot be read; start from the model's unquantized weights",
    )


def inconsistent(stored: Checkpoint, problem: str) -> CheckpointError:
    return CheckpointError(
        "inconsistent_checkpoint",
        f"{stored.uri}: {problem}; export it again, or start from the unquantized weights",
    )
