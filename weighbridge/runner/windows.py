"""Cuts texts and conversations into the windows of tokens that a model is run on."""

from collections.abc import Sequence
from typing import Any

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.runner.forward import Tokens
from weighbridge.runner.texts import Text

WINDOW_TOKENS = 512


def context_length(config: Any) -> int:
    text = config.get_text_config()
    lengths = (
        getattr(text, f"max_{name}", None) for name in ("position_embeddings", "target_positions")
    )
    return next((length for length in lengths if isinstance(length, int) and length > 0), 1 << 20)


def passages(tokenizer: Any, documents: Sequence[Text], count: int, length: int) -> list[Tokens]:
    """Returns runs of tokens that all have one length, with no special tokens around them."""
    tokens = _encode(tokenizer, documents, count, "validation.text_uri")[: max(count, 2)]
    length = max(1, min(length, len(tokens)))
    return [tokens[start : start + length] for start in range(0, len(tokens) - length + 1, length)]


def frame_of(tokenizer: Any) -> tuple[Tokens, Tokens]:
    """Returns the special tokens that the tokenizer puts before and after a text."""
    framed, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    start = next((n for n in range(len(framed)) if framed[n : n + len(bare)] == bare), 0)
    return framed[:start], framed[start + len(bare) :]


def _encode(tokenizer: Any, documents: Sequence[Text], count: int, field: str) -> Tokens:
    tokens: Tokens = []
    for document in documents:
        tokens += tokenizer.encode(_render(tokenizer, document, field), add_special_tokens=False)
        if len(tokens) > count:
            break
    if len(tokens) < 2:
        raise RequestError(
            ErrorCode.INVALID_REQUEST, f"{field}: the text is too short; give a longer one"
        )
    return tokens


def make_windows(
    tokenizer: Any, documents: Sequence[Text], count: int, context: int, field: str
) -> list[Tokens]:
    """All of a window but its last token is input, and all but its first is scored."""
    tokens = _encode(tokenizer, documents, count, field)
    step = min(WINDOW_TOKENS, context)
    # Some families, Gemma among them, predict badly in a window that lacks their first token.
    if first := [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]:
        tokens = tokens[tokens[:1] == first :][:count]
        return [first + tokens[start : start + step] for start in range(0, len(tokens), step)]
    tokens = tokens[: count + 1]
    return [tokens[start : start + step + 1] for start in range(0, len(tokens) - 1, step)]


def _render(tokenizer: Any, document: Text, field: str) -> str:
    if isinstance(document, str):
        return document
    if not tokenizer.chat_template:
        return "".join(f"{turn['role']}: {turn['content']}\n" for turn in document) + "\n"
    try:
        return str(tokenizer.apply_chat_template(document, tokenize=False))
    except Exception as error:  # a template may raise anything
        raise RequestError(
            ErrorCode.INVALID_REQUEST,
            f"{field}: the model's chat template refuses a conversation ({error}); mend its "
            "roles, or give `text` in place of `messages`",
        ) from error
