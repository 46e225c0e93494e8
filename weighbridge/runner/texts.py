"""Reads the texts that models are scored and calibrated on, and cuts them into tokens."""

import codecs
import json
from collections.abc import Sequence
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

Tokens = list[int]
Text = str | list[dict[str, str]]
"""A text is plain, or a conversation whose turns have a `role` and a `content`."""

WINDOW_TOKENS = 512
BATCH_TOKENS = 2048


def evaluation_text() -> str:
    """Returns passages of each kind in turn, so that any length of the text has them all."""
    kinds = [
        _own_text(kind).split(_PASSAGE_BREAK) for kind in ("prose", "code", "chat", "languages")
    ]
    return "\n\n".join(passage for turn in zip_longest(*kinds) for passage in turn if passage)


def calibration_text() -> str:
    """Returns a text with no passage of the evaluation text, which would flatter the scales."""
    return _own_text("calibration")


def _own_text(name: str) -> str:
    return (files("weighbridge.runner") / "text" / f"{name}.txt").read_text("utf-8").strip()


def read_texts(field: str, location: Snapshot) -> list[Text]:
    """Reads the start of a plain text or JSON Lines file of any size."""
    if location.named is None:
        raise _invalid(field, f"{location.uri} is a folder; name a file")
    file = location.files[location.named]
    try:
        text, is_whole = _decode(file)
        if file.name.lower().endswith((".jsonl", ".ndjson", ".json")):
            texts = [t for t in _parse_records(text, is_whole) if t and t != "\n\n"]
        else:
            texts = [text[:_MAX_CHARACTERS]] if text.strip() else []
        if not texts:
            raise ValueError("holds no text")
    except ValueError as error:
        raise _invalid(field, f"{file.uri} {error}") from None
    return texts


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
    """Parses records that follow each other or form an array, however the lines are broken."""
    decoder, position = json.JSONDecoder(), 0
    texts: list[Text] = []
    is_array = text.lstrip().startswith("[")
    while True:
        while position < len(text) and text[position] in (" \t\n[,]" if is_array else " \t\n"):
            position += 1
        if position == len(text):
            return texts
        try:
            record, end = decoder.raw_decode(text, position)
            texts.append(_parse_record(record))
        except (ValueError, RecursionError) as error:
            if texts and not is_whole and isinstance(error, json.JSONDecodeError):
                return texts  # The part that was read ends inside a record.
            problem = error.msg if isinstance(error, json.JSONDecodeError) else error
            line = text.count("\n", 0, position) + 1
            raise ValueError(f"has a faulty record at line {line}: {problem}") from None
        position = end


def _parse_record(record: Any) -> Text:
    match record:
        case str(text) | {"text": str(text)}:
            return _without_surrogates(text.strip("\n")) + "\n\n"
        case {"messages": list(turns)} | {"conversations": list(turns)}:
            return [_turn(turn) for turn in turns]
    raise ValueError("it needs a `text`, or a list of `messages`")


def _turn(turn: Any) -> dict[str, str]:
    match turn:
        case {"role": str(role), "content": str(text)} | {"from": str(role), "value": str(text)}:
            pass
        case {"role": str(role), "content": list(parts)}:
            text = "".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
        case {"role": str(role)} if turn.get("content") is None:  # The turn calls a tool.
            text = ""
        case _:
            raise ValueError("each message needs a `role` and a `content`")
    role = _ROLES.get(role, role)
    return {"role": _without_surrogates(role), "content": _without_surrogates(text)}


def _without_surrogates(text: str) -> str:
    """Replaces halves of surrogate pairs, which scraped data holds and tokenizers fail on."""
    return text.encode(errors="replace").decode()


def context_length(config: Any) -> int:
    text = config.get_text_config()
    lengths = (
        getattr(text, f"max_{name}", None) for name in ("position_embeddings", "target_positions")
    )
    return next((length for length in lengths if isinstance(length, int) and length > 0), 1 << 20)


def passages(tokenizer: Any, texts: Sequence[Text], count: int, length: int) -> list[Tokens]:
    """Returns runs of tokens that all have one length, with no special tokens around them."""
    tokens = _encode(tokenizer, texts, count, "validation.text_uri")[: max(count, 2)]
    length = max(1, min(length, len(tokens)))
    return [tokens[start : start + length] for start in range(0, len(tokens) - length + 1, length)]


def frame_of(tokenizer: Any) -> tuple[Tokens, Tokens]:
    """Returns the special tokens that the tokenizer puts before and after a text."""
    framed, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    start = next((n for n in range(len(framed)) if framed[n : n + len(bare)] == bare), 0)
    return framed[:start], framed[start + len(bare) :]


def _encode(tokenizer: Any, texts: Sequence[Text], count: int, field: str) -> Tokens:
    tokens: Tokens = []
    for text in texts:
        tokens += tokenizer.encode(_render(tokenizer, text, field), add_special_tokens=False)
        if len(tokens) > count:
            break
    if len(tokens) < 2:
        raise _invalid(field, "the text is too short; give a longer one")
    return tokens


def make_windows(
    tokenizer: Any, texts: Sequence[Text], count: int, context: int, field: str
) -> list[Tokens]:
    """Returns windows whose tokens are input but for the last, and scored but for the first."""
    return cut_windows(tokenizer, _encode(tokenizer, texts, count, field), count, context)


def cut_windows(tokenizer: Any, tokens: Tokens, count: int, context: int) -> list[Tokens]:
    step = min(WINDOW_TOKENS, context)
    # Some families, Gemma among them, predict badly in a window that lacks their first token.
    first = [tokenizer.bos_token_id]
    if tokenizer.encode("a")[:1] == first:
        tokens = tokens[1 : count + 1] if tokens[:1] == first else tokens[:count]
        return [first + tokens[start : start + step] for start in range(0, len(tokens), step)]
    tokens = tokens[: count + 1]
    return [tokens[start : start + step + 1] for start in range(0, len(tokens) - 1, step)]


def _render(tokenizer: Any, text: Text, field: str) -> str:
    if isinstance(text, str):
        return text
    if not tokenizer.chat_template:
        return "".join(f"{turn['role']}: {turn['content']}\n" for turn in text) + "\n"
    try:
        return str(tokenizer.apply_chat_template(text, tokenize=False))
    except Exception as error:  # A template may raise anything.
        raise _invalid(
            field,
            f"the model's chat template refuses a conversation ({error}); mend its "
            "roles, or give `text` in place of `messages`",
        ) from error


def _invalid(field: str, problem: str) -> RequestError:
    return RequestError(ErrorCode.INVALID_REQUEST, f"{field}: {problem}")
