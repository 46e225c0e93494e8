"""Checks a chat template, and finds what it writes at the end of the model's turn."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from jinja2 import Template, TemplateSyntaxError, UndefinedError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.quality.vocabulary import Vocabulary

_TURNS = (("user", "First question"), ("assistant", "The answer"), ("user", "Second question"))
_BROKEN = FindingCode.CHAT_TEMPLATE_BROKEN
_TURN_MARK = re.compile(r"<\|\w+\|>|<\w+_of_turn>")
# This tag is transformers' own, and only marks the model's turns.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")


def check_chat_template(candidate: Vocabulary, reference: Vocabulary | None) -> list[Finding]:
    theirs, ours = reference.chat_template if reference else None, candidate.chat_template
    if theirs and not ours:
        message = "The reference's chat template is missing, so a server cannot chat; copy it over."
        return [finding("fail", FindingCode.CHAT_TEMPLATE_MISSING, message)]
    try:
        _compile(ours or "")
    except (TemplateSyntaxError, RecursionError) as error:
        message = f"The chat template does not parse ({error}); repair it, or copy it over again."
        return [finding("warn" if theirs == ours else "fail", _BROKEN, message)]
    if theirs and ours != theirs:
        message = "The chat template differs from the reference's; check that this is meant."
        return [finding("warn", FindingCode.CHAT_TEMPLATE_DIFFERS, message)]
    if ours and (problem := _unknown_tokens(candidate)):
        is_inherited = reference is not None and _unknown_tokens(reference) == problem
        message = f"The chat template {problem}; use the template that belongs to this model."
        return [finding("info" if is_inherited else "warn", _BROKEN, message)]
    return []


def _unknown_tokens(vocabulary: Vocabulary) -> str | None:
    """Returns a clause if the template was written for another tokenizer."""
    try:
        _render(vocabulary, _TURNS, as_parts=False)
    except UndefinedError as error:
        role = re.match(r"'(\w+_token)' is undefined", str(error))
        return role and f"needs a `{role[1]}`, and the tokenizer's settings name none"
    except Exception:  # A template may raise anything, and may be meant for other roles.
        return None
    if vocabulary.tokenizer and not turn_enders(vocabulary):
        for mark in _TURN_MARK.findall("".join(_after_answers(vocabulary))):
            if vocabulary.id_of(mark) is None:
                return f"ends a turn with {mark!r}, which is no token of this tokenizer"
    return None


def turn_enders(vocabulary: Vocabulary) -> dict[str, int]:
    """Returns the added tokens that the template puts after an answer."""
    after = "".join(_after_answers(vocabulary))
    found = [token for token in vocabulary.added if token.strip() and token in after]
    return {token: vocabulary.added[token] for token in sorted(found, key=after.index)}


def _after_answers(vocabulary: Vocabulary) -> Iterator[str]:
    """Yields what follows a last answer and an earlier one, as the two may differ."""
    for turns in (_TURNS[:2], _TURNS):
        for as_parts in (False, True):
            with suppress(Exception):  # A template may raise anything, and then it shows nothing.
                _, answer, rest = _render(vocabulary, turns, as_parts).partition(_TURNS[1][1])
                if answer:
                    yield rest.partition(_TURNS[2][1])[0]
                    break


def _render(vocabulary: Vocabulary, turns: Sequence[tuple[str, str]], as_parts: bool) -> str:
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text}
        for role, text in turns
    ]
    template = _compile(vocabulary.chat_template or "")
    return template.render(messages=messages, strftime_now=str, **vocabulary.named_tokens)


def _compile(text: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **_: json.dumps(value)
    return environment.from_string(_GENERATION_TAG.sub(r"\1with", text))
