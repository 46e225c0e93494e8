"""Checks that a head is stored as the config's tying says."""

from collections.abc import Iterator

import numpy as np

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.catalog import family_of
from weighbridge.families.tying import HEAD, is_said_to_tie, lacks_head, tied_groups


def check_tied_heads(checkpoint: Checkpoint) -> list[Finding]:
    return [*_untied_heads(checkpoint), *_lost_head(checkpoint)]


def _lost_head(checkpoint: Checkpoint) -> Iterator[Finding]:
    is_untied = checkpoint.setting("tie_word_embeddings") is False
    if family_of(checkpoint).keeps_stored_head and is_untied and lacks_head(checkpoint):
        message = (
            f"config.json says that {HEAD} is not tied, and {checkpoint.uri} lacks it, so "
            "transformers silently uses the embedding in its place; store the head"
        )
        yield finding("warn", FindingCode.MISSING_TENSOR, message, HEAD)


def _untied_heads(checkpoint: Checkpoint) -> Iterator[Finding]:
    """transformers keeps a stored head that differs from the embedding, and vLLM drops it."""
    if not is_said_to_tie(checkpoint) or family_of(checkpoint).keeps_stored_head:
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
