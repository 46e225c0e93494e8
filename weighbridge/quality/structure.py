"""Checks a checkpoint as a runtime sees it, for faults that no tensor's values show."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from weighbridge.checkpoint import Checkpoint
from weighbridge.contract.finding_codes import Cause, FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.precision import is_routing_bias
from weighbridge.quality.tied_heads import check_tied_heads
from weighbridge_kernels.dtypes import F32

_MAX_BIASES = 64
_VALUES_PER_STEP = 4


def check_structure(checkpoint: Checkpoint, is_ours: bool) -> list[Finding]:
    # A mismatch is harmless in a source, but a runtime goes by the config.
    findings = [
        each.model_copy(update={"severity": "fail", "cause": each.code})
        for each in checkpoint.findings
        if each.code == FindingCode.CONFIG_MISMATCH and (is_ours or each.cause != Cause.NOT_LINEAR)
    ]
    if checkpoint.rules.faults:
        findings += checkpoint.rules.faults(checkpoint, is_ours)
    findings += check_tied_heads(checkpoint)
    if not is_ours:
        findings += _collapsed_routing_bias(checkpoint)
    return [*findings, *_unusable_kv_scales(checkpoint)]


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
