"""Checks a chat template, and finds what it writes at the end of the model's turn."""

import json
import re
from contextlib import suppress
from typing import Any

from jinja2 import Template, TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from weighbridge.quality.checks import finding
from weighbridge.quality.vocabulary import Vocabulary
from weighbridge.report import Finding

_TURNS = (("user", "First question"), ("assistant", "The answer"), ("user", "Second question"))
# transformers' own tag, which only marks the model's turns.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")


def check_chat_template(candidate: Vocabulary, reference: Vocabulary | None) -> list[Finding]:
    theirs, ours = reference.chat_template if reference else None, candidate.chat_template
    if theirs and not ours:
        message = "The reference's chat template is missing, so a server cannot chat; copy it over."
        return [finding("fail", "chat_template_missing", message)]
    try:
        _compile(ours or "")
    except (TemplateSyntaxError, RecursionError) as error:
        message = f"The chat template does not parse ({error}); repair it, or copy it over again."
        return [finding("warn" if theirs == ours else "fail", "chat_template_broken", message)]
    if theirs and ours != theirs:
        message = "The chat template differs from the reference's; check that this is meant."
        return [finding("warn", "chat_template_differs", message)]
    return []


def turn_enders(vocabulary: Vocabulary) -> dict[str, int]:
    """Returns the added tokens that the template puts between an answer and the next question."""
    for as_parts in (False, True):
        with suppress(Exception):  # A template may raise anything, and then it shows nothing.
            _, answer, rest = _render(vocabulary, as_parts).partition(_TURNS[1][1])
            if answer:
                between = rest.partition(_TURNS[2][1])[0]
                found = [token for token in vocabulary.added if token.strip() and token in between]
                return {
                    token: vocabulary.added[token] for token in sorted(found, key=between.index)
                }
    return {}


def _render(vocabulary: Vocabulary, as_parts: bool) -> str:
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text}
        for role, text in _TURNS
    ]
    roles = ("bos_token", "eos_token", "pad_token", "unk_token")
    tokens = {role: token for role in roles if (token := vocabulary.named_token(role))}
    template = _compile(vocabulary.chat_template or "")
    return template.render(messages=messages, strftime_now=str, **tokens)


def _compile(text: str) -> Template:
    def to_json(value: Any, **_: Any) -> str:
        return json.dumps(value)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    return environment.from_string(_GENERATION_TAG.sub(r"\1with", text))
