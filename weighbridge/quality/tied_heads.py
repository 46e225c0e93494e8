"""Checks that a head is stored, and quantized, as the config's tying says."""

from collections.abc import Iterator

import numpy as np

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.checkpoint.config import split_quantization
from weighbridge.contract.finding_codes import Cause, FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.catalog import architecture_of, family_of, generates_tokens
from weighbridge.families.roles import module_of
from weighbridge.families.tying import HEAD, is_said_to_tie, tied_groups
from weighbridge.formats.layouts.compressed_tensors import declares


def check_tied_heads(checkpoint: Checkpoint, is_ours: bool) -> list[Finding]:
    of_other_tools = () if is_ours else _tied_head_not_ignored(checkpoint)
    return [*_untied_heads(checkpoint), *_lost_head(checkpoint), *of_other_tools]


def _is_like_t5(checkpoint: Checkpoint) -> bool:
    """Its class ties a head that is not stored, and keeps one that is, whatever its config says."""
    return "t5" in family_of(checkpoint)


def _lacks_head(checkpoint: Checkpoint) -> bool:
    """Returns whether the class that the config names has a head, which is not stored."""
    if not architecture_of(checkpoint) or not generates_tokens(checkpoint):
        return False
    return any(HEAD in group and group[HEAD] is None for group in tied_groups(checkpoint))


def _lost_head(checkpoint: Checkpoint) -> Iterator[Finding]:
    is_untied = checkpoint.setting("tie_word_embeddings") is False
    if _is_like_t5(checkpoint) and is_untied and _lacks_head(checkpoint):
        message = (
            f"config.json says that {HEAD} is not tied, and {checkpoint.uri} lacks it, so "
            "transformers silently uses the embedding in its place; store the head"
        )
        yield finding("warn", FindingCode.MISSING_TENSOR, message, HEAD)


def _tied_head_not_ignored(checkpoint: Checkpoint) -> Iterator[Finding]:
    stored = checkpoint.undecoded
    if checkpoint.format != "compressed-tensors" or not stored or not is_said_to_tie(checkpoint):
        return
    quantization = split_quantization(stored.config or {})[1]
    if _lacks_head(checkpoint) and declares(stored, quantization)([module_of(HEAD)]):
        message = (
            f"{HEAD} is tied and has no scales, but the config calls it quantized, so "
            "transformers silently makes them up; add it to `ignore`."
        )
        yield finding("warn", FindingCode.TRANSFORMERS_MISREADS, message, cause=Cause.UNCONFIRMED)


def _untied_heads(checkpoint: Checkpoint) -> Iterator[Finding]:
    """transformers keeps a stored head that differs from the embedding, and vLLM drops it."""
    if not is_said_to_tie(checkpoint) or _is_like_t5(checkpoint):
        return
    for group in tied_groups(checkpoint):
        stored = [tensor for tensor in group.values() if tensor]
        if (
            len(stored) > 1
            and stored[0].shape == stored[-1].shape
            and not _is_copy(stored[0], stored[-1])
        ):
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
