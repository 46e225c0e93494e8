"""Checks that a checkpoint's tokenizer fits its model. It needs no transformers."""

import re

from weighbridge.quality.checks import finding
from weighbridge.quality.vocabulary import Vocabulary
from weighbridge.report import Finding

# Text-only models share a tokenizer with their multimodal kin, and have no rows for these.
_OF_OTHER_MEDIA = re.compile(r"(image|audio|video)_token")


def check_tokenizer(candidate: Vocabulary, reference: Vocabulary | None) -> list[Finding]:
    """`reference` is None unless it is another checkpoint than the job's source."""
    return [*_ids_past_embedding(candidate, reference), *_truncation(candidate, reference)]


def _past_embedding(vocabulary: Vocabulary) -> dict[str, int]:
    rows = vocabulary.embedding_rows
    roles = filter(_OF_OTHER_MEDIA.fullmatch, vocabulary.settings)
    unused = set(map(vocabulary.named_token, roles))
    tokens = vocabulary.added.items()
    return {
        token: n for token, n in tokens if rows is not None and n >= rows and token not in unused
    }


def _ids_past_embedding(candidate: Vocabulary, reference: Vocabulary | None) -> list[Finding]:
    rows, size = candidate.embedding_rows, candidate.trained_size
    cure = "resize the embedding, or use the model's own tokenizer"
    if rows is not None and size is not None and size > rows:
        message = f"The tokenizer has {size} tokens, and the embedding only {rows} rows; {cure}."
        return [finding("fail", "ids_past_embedding", message)]
    if not (past := _past_embedding(candidate)):
        return []
    token, number = next(iter(past.items()))
    message = (
        f"{len(past)} added tokens, such as {token!r} ({number}), lie past the embedding's {rows} "
        f"rows, so a text that holds one crashes the model; {cure}."
    )
    if reference is None:
        return [finding("warn", "ids_past_embedding", message)]
    is_inherited = past.keys() <= _past_embedding(reference).keys()
    return [finding("info" if is_inherited else "fail", "ids_past_embedding", message)]


def _truncation(candidate: Vocabulary, reference: Vocabulary | None) -> list[Finding]:
    """Calibration scripts leave it on. Embedders and classifiers are published with it."""
    ours = candidate.tokenizer and candidate.tokenizer.truncation
    theirs = reference and reference.tokenizer and reference.tokenizer.truncation
    if not ours or (reference is None and not candidate.chat_template) or ours == theirs:
        return []
    message = (
        f"tokenizer.json cuts every text at {ours['max_length']} tokens, in any runtime that reads "
        "it directly; set its `truncation` to null."
    )
    return [finding("warn", "tokenizer_truncates", message)]
