"""Writes Markdown in which other people's text stays text.

Such text stands in a code span. There no renderer makes a link, a mention, an emoji or a formula of
it, which escaping alone would not prevent.
"""

import re
from collections.abc import Sequence

_MAX_CHARACTERS = 600


def code_span(text: str | None) -> str:
    if not text:
        return ""
    if len(text) > _MAX_CHARACTERS:
        text = text[:_MAX_CHARACTERS] + "…"
    text = _on_one_line(text)
    fence = "`" * (1 + _most_backticks(text))
    padding = " " if text[0] in "` " or text[-1] in "` " else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def code_cell(text: str | None) -> str:
    """Returns a code span with escaped bars, as a table splits at a bar even within one."""
    return code_span(text).replace("|", "\\|")


def code_block(text: str, language: str = "") -> str:
    fence = "`" * max(3, 1 + _most_backticks(text))
    return f"{fence}{language}\n{text}\n{fence}"


def escaped(text: str) -> str:
    """Returns a sentence of our own, whose punctuation then means nothing to a renderer."""
    return re.sub(r"[^\w\s.,']", r"\\\g<0>", _on_one_line(text))


def markdown_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def _most_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _on_one_line(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
