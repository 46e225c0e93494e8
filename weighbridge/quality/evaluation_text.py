"""The text that both models are scored on, and the prompts that they continue."""

import codecs
from importlib.resources import files
from itertools import zip_longest

from weighbridge.errors import RequestError
from weighbridge.storage.snapshot import Snapshot

DEFAULT_PROMPTS = (
    "Hi, who",
    "The capital of France is",
    "def fibonacci(n):",
    "To make a cup of tea, first",
)
# Ample for the most tokens that a request may score.
_MAX_TEXT_BYTES = 2 << 20
_PASSAGE_BREAK = "\n\n\n"


def read_text(location: Snapshot | None) -> str:
    if location is None:
        return _default_text()
    if location.named is None:
        raise RequestError(
            "invalid_request", f"validation.text_uri: {location.uri} is a folder; name a text file"
        )
    file = location.files[location.named]
    content = file.read(0, min(file.size, _MAX_TEXT_BYTES))
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    decoder = codecs.getincrementaldecoder("utf-16" if is_utf16 else "utf-8-sig")()
    try:
        text = decoder.decode(content, final=len(content) == file.size)
    except UnicodeDecodeError as error:
        raise RequestError(
            "invalid_request",
            f"validation.text_uri: {file.uri} is not UTF-8 at byte {error.start}; save it as UTF-8",
        ) from None
    if not text.strip() or "\0" in text:
        raise RequestError(
            "invalid_request", f"validation.text_uri: {file.uri} holds no text; name a text file"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _default_text() -> str:
    """Passages of each kind take turns, so that any length of it has them all."""
    folder = files("weighbridge.quality") / "text"
    kinds = [
        (folder / f"{kind}.txt").read_text("utf-8").strip().split(_PASSAGE_BREAK)
        for kind in ("prose", "code", "chat", "languages")
    ]
    return "\n\n".join(passage for turn in zip_longest(*kinds) for passage in turn if passage)
