"""Checks that a checkpoint reads text as its reference does. It needs no transformers."""

from collections.abc import Callable
from typing import Any

from weighbridge.checkpoint import Checkpoint
from weighbridge.formats.documents import read_json_object
from weighbridge.formats.side_files import has_tokenizer
from weighbridge.quality.texts import evaluation_text
from weighbridge.report import Finding
from weighbridge.storage.files import File

Encoder = Callable[[str], list[int]]


def compare_tokenizers(reference: Checkpoint, candidate: Checkpoint) -> list[Finding]:
    if not has_tokenizer(reference.side_files):
        return []
    if not has_tokenizer(candidate.side_files):
        message = "The reference has a tokenizer, and the candidate has none; copy its files over."
        return [Finding(severity="warn", code="tokenizer_missing", message=message)]
    return _compare_tokens(reference, candidate) + _compare_templates(reference, candidate)


def _fast_tokenizer(file: File) -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(file.read_all().decode("utf-8-sig"))
    # Calibration scripts leave these switched on, and transformers sets them anew for each call.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _fast_encoder(file: File) -> Encoder:
    tokenizer = _fast_tokenizer(file)
    return lambda text: list(tokenizer.encode(text, add_special_tokens=False).ids)


def _sentencepiece_encoder(file: File) -> Encoder:
    from sentencepiece import SentencePieceProcessor

    encode: Encoder = SentencePieceProcessor(model_proto=file.read_all()).encode
    return encode


_ENCODERS = {"tokenizer.json": _fast_encoder, "tokenizer.model": _sentencepiece_encoder}


def _compare_tokens(reference: Checkpoint, candidate: Checkpoint) -> list[Finding]:
    name = next(
        (n for n in _ENCODERS if n in reference.side_files and n in candidate.side_files), ""
    )
    if not name:
        message = "The tokenizers are stored in different forms, and were not compared."
        return [Finding(severity="info", code="tokenizer_not_compared", message=message)]
    theirs, ours = reference.side_files[name], candidate.side_files[name]
    if theirs.read_all() == ours.read_all():
        return []
    text, tokens = evaluation_text(), []
    for file in (theirs, ours):
        try:
            tokens.append(_ENCODERS[name](file)(text))
        except Exception as error:  # both libraries raise plain exceptions
            message = f"{file.uri} does not load: {error}"
            if file is theirs:
                return [Finding(severity="info", code="tokenizer_not_compared", message=message)]
            return [Finding(severity="fail", code="tokenizer_differs", message=message)]
    if tokens[0] != tokens[1]:
        problem = "gives other tokens than the reference's for the same text"
    elif name == "tokenizer.json" and (lost := _lost_special_token(theirs, ours)):
        problem = f"lacks the reference's special token {lost!r}, or gives it another id"
    else:
        return _compare_frames(theirs, ours) if name == "tokenizer.json" else []
    message = f"{name} {problem}; copy that one over."
    return [Finding(severity="fail", code="tokenizer_differs", message=message)]


def _lost_special_token(reference: File, candidate: File) -> str | None:
    """No plain text holds these, and every conversation does."""
    theirs, ours = _fast_tokenizer(reference), _fast_tokenizer(candidate)
    for number, token in sorted(theirs.get_added_tokens_decoder().items()):
        if token.special and ours.token_to_id(token.content) != number:
            return str(token.content)
    return None


def _compare_frames(reference: File, candidate: File) -> list[Finding]:
    """Only a warning, as some classes of tokenizer add these tokens whatever the file says."""
    theirs, ours = (_fast_tokenizer(file).encode("").tokens for file in (reference, candidate))
    if theirs == ours:
        return []
    message = f"tokenizer.json adds {ours} to each text, and the reference's adds {theirs}."
    return [Finding(severity="warn", code="tokenizer_differs", message=message)]


def _chat_template(checkpoint: Checkpoint) -> Any:
    files = checkpoint.side_files
    template: Any = None
    if file := files.get("chat_template.jinja"):
        template = file.read_all().decode("utf-8-sig", errors="replace")
    elif file := files.get("chat_template.json") or files.get("tokenizer_config.json"):
        template = read_json_object(file).get("chat_template")
    for named in template if isinstance(template, list) else ():
        if isinstance(named, dict) and named.get("name") == "default":
            template = named.get("template")
    return template.replace("\r\n", "\n").strip() if isinstance(template, str) else template


def _compare_templates(reference: Checkpoint, candidate: Checkpoint) -> list[Finding]:
    theirs, ours = _chat_template(reference), _chat_template(candidate)
    if not theirs or ours == theirs:
        return []
    if ours:
        message = "The chat template differs from the reference's; check that this is meant."
        return [Finding(severity="warn", code="chat_template_differs", message=message)]
    message = "The reference's chat template is missing, so a server cannot chat; copy it over."
    return [Finding(severity="fail", code="chat_template_missing", message=message)]
