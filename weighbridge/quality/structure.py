"""Checks a checkpoint as a runtime sees it, for faults that no tensor's values show."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.checkpoint.config import split_quantization
from weighbridge.contract.finding_codes import Cause, FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.catalog import CONV1D_FAMILIES
from weighbridge.families.fusion import fused_groups
from weighbridge.families.precision import is_routing_bias
from weighbridge.families.roles import Role, role_of
from weighbridge.formats.schemes.fp8 import Fp8Tensor
from weighbridge.quality.tied_heads import check_tied_heads
from weighbridge_kernels.dtypes import F32

_FOR_LINEAR_LAYERS = ("compressed-tensors", "modelopt", "fp8", "scale-weight")
_MAX_BIASES = 64
_VALUES_PER_STEP = 4
_CONV1D = (".attn.c_attn.weight", ".attn.c_proj.weight", ".mlp.c_fc.weight", ".mlp.c_proj.weight")


def check_structure(checkpoint: Checkpoint, is_ours: bool) -> list[Finding]:
    """Of our own output, the plan has already said where a runtime would refuse it."""
    # Harmless in a source, but a runtime goes by the config.
    findings = [
        finding.model_copy(update={"severity": "fail", "cause": FindingCode.CONFIG_MISMATCH})
        for finding in checkpoint.findings
        if finding.code == FindingCode.CONFIG_MISMATCH
        and (is_ours or finding.cause != Cause.NOT_LINEAR)
    ]
    if checkpoint.format in _FOR_LINEAR_LAYERS and not is_ours:
        quantized = [tensor for tensor in checkpoint.tensors.values() if tensor.encoding.quantized]
        findings += [*_unloadable(checkpoint, quantized), *_unequal_scales(checkpoint, quantized)]
    findings += [*_uncompressed_status(checkpoint), *check_tied_heads(checkpoint, is_ours)]
    if not is_ours:
        findings += _collapsed_routing_bias(checkpoint)
    return [*findings, *_unusable_kv_scales(checkpoint)]


def _uncompressed_status(checkpoint: Checkpoint) -> Iterator[Finding]:
    if checkpoint.format != "compressed-tensors" or checkpoint.undecoded is None:
        return
    declared = split_quantization(checkpoint.undecoded.config or {})[1]
    if (status := declared.get("quantization_status")) != "compressed":
        message = (
            f"`quantization_status` in config.json is {status!r}, so transformers takes the codes "
            "for weights, with no error; set it to 'compressed'."
        )
        yield finding("warn", FindingCode.TRANSFORMERS_MISREADS, message)


def _collapsed_routing_bias(checkpoint: Checkpoint) -> Iterator[Finding]:
    """With no reference, narrowing shows only where it left the biases hardly any steps apart."""
    biases = (t for name, t in checkpoint.tensors.items() if is_routing_bias(name) and t.is_float)
    for bias in islice(biases, _MAX_BIASES):
        if bias.dtype.itemsize > 2 or bias.rows * bias.cols <= _VALUES_PER_STEP:
            continue
        values = bias.read(dtype=F32)
        steps = len(np.unique(values))
        if np.abs(values).min() > 1 and steps * _VALUES_PER_STEP <= values.size:
            message = (
                f"{bias.name} is stored as {bias.dtype}, in which its {values.size} values have "
                f"become {steps}, so tokens go to other experts; keep it in float32"
            )
            yield finding("warn", FindingCode.PRECISION_LOST, message, bias.name)
            return


def _unusable_kv_scales(checkpoint: Checkpoint) -> Iterator[Finding]:
    for scale in checkpoint.kv_scales.values():
        if not 0 < (value := float(scale.read().item())) < math.inf:
            message = f"{scale.name} is {value}, not a positive, finite number; calibrate it again"
            yield finding("fail", FindingCode.UNUSABLE_SCALE, message, scale.name)


def _unloadable(checkpoint: Checkpoint, quantized: list[Tensor]) -> Iterator[Finding]:
    has_conv1d = checkpoint.setting("model_type") in CONV1D_FAMILIES
    is_compressed = checkpoint.format == "compressed-tensors"
    rules = {
        Cause.QUANTIZED_EMBEDDING: (
            [t for t in quantized if role_of(t) is Role.EMBEDDING],
            "is an embedding: loaders drop its scale and use the bare codes; add it to the "
            "layers that are left out",
        ),
        Cause.QUANTIZED_CONV1D: (
            [t for t in quantized if has_conv1d and is_compressed and t.name.endswith(_CONV1D)],
            "belongs to a Conv1D layer: loaders drop its scales and use the bare codes; serve "
            "this family unquantized",
        ),
        Cause.RAGGED_INPUT_GROUPS: (
            [t for t in quantized if is_compressed and _has_ragged_groups(t)],
            "has columns that do not fill the groups in which its input is quantized, so its "
            "first forward pass fails in transformers; quantize it per channel",
        ),
    }
    for cause, (tensors, problem) in rules.items():
        if tensors:
            others = f" ({len(tensors)} tensors are like it)" if len(tensors) > 1 else ""
            yield finding(
                "fail",
                FindingCode.UNLOADABLE,
                f"{tensors[0].name} {problem}{others}",
                tensors[0].name,
                cause=cause,
            )


def _has_ragged_groups(weight: Tensor) -> bool:
    inputs = weight.encoding.inputs
    is_grouped = inputs is not None and inputs.granularity == "group"
    return bool(inputs and is_grouped and weight.cols % inputs.group_size)


def _unequal_scales(checkpoint: Checkpoint, quantized: list[Tensor]) -> Iterator[Finding]:
    if checkpoint.format == "scale-weight":  # nothing that reads it fuses layers
        return
    for group in fused_groups(t for t in quantized if t.encoding.name == "fp8-tensor"):
        if len({t.scales.read().item() for t in group if isinstance(t, Fp8Tensor)}) > 1:
            message = (
                f"{group[0].name} and the layers that are fused with it have unequal scales. That "
                "is legal: runtimes round them again, to the largest."
            )
            yield finding("info", FindingCode.UNEQUAL_SCALES, message, group[0].name)
            return
