"""Tells a vocabulary's padding rows, which no token reaches, from rows that matter."""

from contextlib import suppress

from weighbridge.checkpoint import Checkpoint
from weighbridge.contract.errors import CheckpointError
from weighbridge.quality.vocabulary import Vocabulary


def shared_rows(reference: Checkpoint, candidate: Checkpoint) -> int | None:
    """Returns the smaller of two vocabulary sizes, if they differ in nothing but padding."""
    sizes = [each.setting("vocab_size") for each in (reference, candidate)]
    if sizes[0] == sizes[1] or not all(type(size) is int for size in sizes):
        return None
    rows: int = min(sizes)
    with suppress(CheckpointError):  # The check of the tokenizer names a file that is broken.
        vocabulary = Vocabulary(reference)
        if vocabulary.trained_size is not None:
            added = [number for number in vocabulary.added.values() if number < sizes[0]]
            return rows if max([vocabulary.trained_size - 1, *added]) < rows else None
    return None
