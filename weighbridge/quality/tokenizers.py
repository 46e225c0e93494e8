"""Checks that a checkpoint's tokenizer fits its model. It needs no transformers."""

import re
from typing import Any

from weighbridge.checkpoint import Checkpoint
from weighbridge.checkpoint.json_files import refuse_lfs_pointer
from weighbridge.checkpoint.side_files import is_tokenizer_file
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.quality.vocabulary import Vocabulary, read_side_file, reading

_MAX_POINTER_BYTES = 200
_NEEDS_NO_VOCABULARY = re.compile(r"ByT5|Canine|Perceiver|DiaTokenizer|MyT5")
# Text-only models share a tokenizer with their multimodal relatives, and have no rows for these.
_MEDIA_ROLE = re.compile(r"(image|audio|video)_token")


def check_tokenizer(
    checkpoint: Checkpoint, candidate: Vocabulary, reference: Vocabulary | None
) -> list[Finding]:
    for name, file in checkpoint.side_files.items():
        if is_tokenizer_file(name) and file.size < _MAX_POINTER_BYTES:
            with reading(file):
                refuse_lfs_pointer(file, file.read_all())
    return [
        *_ids_past_embedding(candidate, reference),
        *_truncation(candidate, reference),
        *_fixed_padding(candidate, reference),
        *_image_token(checkpoint, candidate),
    ]


def check_settings_without_vocabulary(vocabulary: Vocabulary) -> list[Finding]:
    """Warns of settings with no vocabulary, whose tokenizer would load and encode to nothing."""
    settings = vocabulary.settings
    kind = str(settings.get("tokenizer_class", ""))
    if not kind or "auto_map" in settings or _NEEDS_NO_VOCABULARY.search(kind):
        return []
    message = f"tokenizer_config.json names a {kind}, but its vocabulary is missing; copy it over."
    return [finding("warn", FindingCode.TOKENIZER_MISSING, message)]


def _past_embedding(vocabulary: Vocabulary) -> dict[str, int]:
    rows = vocabulary.embedding_rows
    roles = filter(_MEDIA_ROLE.fullmatch, vocabulary.settings)
    unused = set(map(vocabulary.named_token, roles))
    used = {token: n for token, n in vocabulary.added.items() if token not in unused}
    return {token: n for token, n in used.items() if rows is not None and n >= rows}


def _ids_past_embedding(candidate: Vocabulary, reference: Vocabulary | None) -> list[Finding]:
    rows, size = candidate.embedding_rows, candidate.trained_size
    cure = "resize the embedding, or use the model's own tokenizer"
    if rows is not None and size is not None and size > rows:
        message = f"The tokenizer has {size} tokens, and the embedding only {rows} rows; {cure}."
        return [finding("fail", FindingCode.IDS_PAST_EMBEDDING, message)]
    if not (past := _past_embedding(candidate)):
        return []
    token, number = next(iter(past.items()))
    message = (
        f"{len(past)} added tokens, such as {token!r} ({number}), lie past the embedding's {rows} "
        f"rows, so a text that holds one crashes the model; {cure}."
    )
    if reference is None:
        return [finding("warn", FindingCode.IDS_PAST_EMBEDDING, message)]
    is_inherited = past.keys() <= _past_embedding(reference).keys()
    return [finding("info" if is_inherited else "fail", FindingCode.IDS_PAST_EMBEDDING, message)]


def _unintended(name: str, candidate: Vocabulary, reference: Vocabulary | None) -> Any:
    """Returns the truncation or padding of tokenizer.json, unless it is meant to be there.

    Calibration scripts leave them on. Embedders and classifiers are published with them.
    """
    ours = candidate.tokenizer and getattr(candidate.tokenizer, name)
    if reference is None:
        return ours if ours and candidate.chat_template else None
    return None if ours == (reference.tokenizer and getattr(reference.tokenizer, name)) else ours


def _truncation(candidate: Vocabulary, reference: Vocabulary | None) -> list[Finding]:
    if not (ours := _unintended("truncation", candidate, reference)):
        return []
    limit = candidate.settings.get("model_max_length")
    if type(limit) is int and ours["max_length"] >= limit and not candidate.chat_template:
        return []
    message = (
        f"tokenizer.json cuts every text at {ours['max_length']} tokens, in any runtime that reads "
        "it directly; set its `truncation` to null."
    )
    return [finding("warn", FindingCode.TOKENIZER_TRUNCATES, message)]


def _fixed_padding(candidate: Vocabulary, reference: Vocabulary | None) -> list[Finding]:
    ours = _unintended("padding", candidate, reference)
    if not ours or not ours["length"]:
        return []
    message = (
        f"tokenizer.json pads every text to {ours['length']} tokens, in any runtime that reads it "
        "directly; set its `padding` to null."
    )
    return [finding("warn", FindingCode.TOKENIZER_DIFFERS, message)]


def _image_token(checkpoint: Checkpoint, vocabulary: Vocabulary) -> list[Finding]:
    """Checks that the model looks for the token with which the processor marks a picture."""
    named = vocabulary.named_tokens.get("image_token")
    token = named or read_side_file(checkpoint, "processor_config.json").get("image_token")
    ours = checkpoint.setting("image_token_id", checkpoint.setting("image_token_index"))
    if type(ours) is not int or type(token) is not str or vocabulary.id_of(token) in (None, ours):
        return []
    message = (
        f"Pictures are marked with {token!r} ({vocabulary.id_of(token)}), and config.json looks "
        f"for the id {ours}, so the model finds no picture; mend `image_token_id`."
    )
    return [finding("warn", FindingCode.CONFIG_MISMATCH, message)]
