"""The texts that models are scored and calibrated on: the user's, or our own."""

import codecs
import json
from importlib.resources import files
from itertools import zip_longest
from typing import Any

from weighbridge.checkpoint.json_files import refuse_lfs_pointer
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.storage.files import File
from weighbridge.storage.snapshot import Snapshot

DEFAULT_PROMPTS = (
    "Hi, who",
    "The capital of France is",
    "def fibonacci(n):",
    "To make a cup of tea, first",
)
_MAX_TEXT_BYTES = 8 << 20
# Ample for the most tokens that a request may ask for.
_MAX_CHARACTERS = 1 << 20
_PASSAGE_BREAK = "\n\n\n"
_ROLES = {"human": "user", "gpt": "assistant"}

Text = str | list[dict[str, str]]
"""A text, or a conversation of `role` and `content`."""


def evaluation_text() -> str:
    """Passages of each kind take turns, so that any length of it has them all."""
    kinds = [
        _own_text(kind).split(_PASSAGE_BREAK) for kind in ("prose", "code", "chat", "languages")
    ]
    return "\n\n".join(passage for turn in zip_longest(*kinds) for passage in turn if passage)


def calibration_text() -> str:
    """It shares no passage with the evaluation text, which would flatter the scales."""
    return _own_text("calibration")


def _own_text(name: str) -> str:
    return (files("weighbridge.runner") / "text" / f"{name}.txt").read_text("utf-8").strip()


def read_texts(field: str, location: Snapshot) -> list[Text]:
    """From the start of a plain text or JSON Lines file of any size."""
    if location.named is None:
        raise RequestError(
            ErrorCode.INVALID_REQUEST, f"{field}: {location.uri} is a folder; name a file"
        )
    file = location.files[location.named]
    try:
        text, is_whole = _decode(file)
        if file.name.lower().endswith((".jsonl", ".ndjson", ".json")):
            documents = [d for d in _parse_records(text, is_whole) if d and d != "\n\n"]
        else:
            documents = [text[:_MAX_CHARACTERS]] if text.strip() else []
        if not documents:
            raise ValueError("holds no text")
    except ValueError as error:
        raise RequestError(ErrorCode.INVALID_REQUEST, f"{field}: {file.uri} {error}") from None
    return documents


def _decode(file: File) -> tuple[str, bool]:
    content = file.read(0, min(file.size, _MAX_TEXT_BYTES))
    refuse_lfs_pointer(file, content)
    is_whole = len(content) == file.size
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    decoder = codecs.getincrementaldecoder("utf-16" if is_utf16 else "utf-8-sig")()
    try:
        text = decoder.decode(content, final=is_whole)
    except UnicodeDecodeError as error:
        raise ValueError(f"is not UTF-8 at byte {error.start}; save it as UTF-8 text") from None
    if "\0" in text:
        raise ValueError("is not text; save it as UTF-8 text or JSON Lines")
    return text.replace("\r\n", "\n").replace("\r", "\n"), is_whole


def _parse_records(text: str, is_whole: bool) -> list[Text]:
    """Records one after another, or in an array, however they are broken into lines."""
    decoder, position = json.JSONDecoder(), 0
    documents: list[Text] = []
    is_array = text.lstrip().startswith("[")
    while True:
        while position < len(text) and text[position] in (" \t\n[,]" if is_array else " \t\n"):
            position += 1
        if position == len(text):
            return documents
        try:
            record, end = decoder.raw_decode(text, position)
            documents.append(_document(record))
        except (ValueError, RecursionError) as error:
            if documents and not is_whole and isinstance(error, json.JSONDecodeError):
                return documents  # the part that was read ends inside a record
            problem = error.msg if isinstance(error, json.JSONDecodeError) else error
            line = text.count("\n", 0, position) + 1
            raise ValueError(f"has a faulty record at line {line}: {problem}") from None
        position = end


def _document(record: Any) -> Text:
    match record:
        case str(text) | {"text": str(text)}:
            return _valid(text.strip("\n")) + "\n\n"
        case {"messages": list(turns)} | {"conversations": list(turns)}:
            return [_turn(turn) for turn in turns]
    raise ValueError("it needs a `text`, or a list of `messages`")


def _turn(turn: Any) -> dict[str, str]:
    match turn:
        case {"role": str(role), "content": str(text)} | {"from": str(role), "value": str(text)}:
            pass
        case {"role": str(role), "content": list(parts)}:
            text = "".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
        case {"role": str(role)} if turn.get("content") is None:  # a call of a tool
            text = ""
        case _:
            raise ValueError("each message needs a `role` and a `content`")
    return {"role": _valid(_ROLES.get(role, role)), "content": _valid(text)}


def _valid(text: str) -> str:
    """Scraped data holds halves of surrogate pairs, on which tokenizers fail."""
    return text.encode(errors="replace").decode()
