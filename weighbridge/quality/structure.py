"""Checks a checkpoint as a runtime sees it, for faults that no tensor's values show."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.contract.finding_codes import Cause, FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.catalog import family_of
from weighbridge.families.precision import is_routing_bias
from weighbridge.families.tying import HEAD, is_said_to_tie, lacks_head, tied_groups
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
    findings += [*_untied_heads(checkpoint), *_lost_head(checkpoint)]
    if not is_ours:
        findings += _collapsed_routing_bias(checkpoint)
    return [*findings, *_unusable_kv_scales(checkpoint)]


def _collapsed_routing_bias(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Finds a routing bias that a narrow dtype has left with hardly any distinct values."""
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


def _lost_head(checkpoint: Checkpoint) -> Iterator[Finding]:
    is_untied = checkpoint.setting("tie_word_embeddings") is False
    if family_of(checkpoint).keeps_stored_head and is_untied and lacks_head(checkpoint):
        message = (
            f"config.json says that {HEAD} is not tied, and {checkpoint.uri} lacks it, so "
            "transformers silently uses the embedding in its place; store the head"
        )
        yield finding("warn", FindingCode.MISSING_TENSOR, message, HEAD)


def _untied_heads(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Finds a tied head that differs from the embedding: transformers keeps it, vLLM drops it."""
    if not is_said_to_tie(checkpoint) or family_of(checkpoint).keeps_stored_head:
        return
    for group in tied_groups(checkpoint):
        stored = [tensor for tensor in group.values() if tensor]
        is_comparable = len(stored) > 1 and stored[0].shape == stored[-1].shape
        if is_comparable and not _is_copy(stored[0], stored[-1]):
            message = (
                f"config.json says that {stored[-1].name} is tied to {stored[0].name}, but they "
                "differ, and runtimes that go by the config drop it; set `tie_word_embeddings` to "
                "false."
            )
            yield finding("warn", FindingCode.HEAD_NOT_TIED, message, stored[-1].name)


def _is_copy(first: Tensor, second: Tensor) -> bool:
    """Returns whether every row of one is the other's, but for rounding."""
    floor = min(t.encoding.tolerance.min_row_sqnr_db.fail or 0 for t in (first, second)) - 3
    for band in first.bands(second.row_block):
        energy, error, _ = second.row_errors(first.read(*band), *band).T
        if (error > np.maximum(energy, energy.mean()) * 10 ** (-floor / 10)).any():
            return False
    return True
