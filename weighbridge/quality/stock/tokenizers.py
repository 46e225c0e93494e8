"""Compares two tokenizers as pipelines: what goes in as text, and what comes back out."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers

from weighbridge.checkpoint.embedder import EMBEDDER_SETTINGS_NAME
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, Severity, finding
from weighbridge.quality.differences import describe, differences
from weighbridge.runner.faults import CannotRun, attempt
from weighbridge.runner.processors import load_tokenizer_from
from weighbridge.runner.texts import evaluation_text

# Each shows a step that ordinary text may not: normal forms, case, spaces, digits, rare bytes.
_UNUSUAL_TEXTS = (
    "Cafe\u0301 caf\u00e9 \u212b \ufb01ne \uff21\uff22 x\u00b2 \u2460",
    "UPPER lower MiXed \u00c9COLE Stra\u00dfe I'M it's , . ! ?",
    "  two leading, two trailing  ",
    " one",
    "tab\tand\r\nline ends\n\n\n    indent\u00a0hard\u200bspace",
    "1234567890 3.14159 1,000,000 2026-01-31",
    "\U0001f600\U0001f1e9\U0001f1ea \U0001d518 \u4f60\u597d\u4e16\u754c \x01\x7f \ufffd",
    "a" * 120,
)
_ROLES = ("bos", "unk", "sep", "cls", "mask")
_MAX_SHOWN_CHARACTERS = 40

Problem = tuple[Severity, str]


def compare_tokenizers(reference: Path, candidate: Path) -> list[Finding]:
    of_settings: list[Finding] = []
    try:
        theirs = load_tokenizer_from(reference)
    except CannotRun as obstacle:
        if not (problems := list(_compare_files(reference, candidate, "fail"))):
            message = (
                f"transformers could not compare the tokenizers: in the reference, {obstacle}."
            )
            return [finding("info", FindingCode.TOKENIZER_NOT_COMPARED, message)]
    else:
        try:
            ours = load_tokenizer_from(candidate)
            with attempt("its tokenizer fails"):
                for tokenizer, folder in ((theirs, reference), (ours, candidate)):
                    tokenizer.model_max_length = _longest_text(tokenizer, folder)
                problems = list(_compare_loaded(theirs, ours, _default_tokens(theirs, reference)))
                of_settings = _compare_settings(theirs, ours)
        except CannotRun as obstacle:
            message = f"The reference's tokenizer works, but the candidate fails, as {obstacle}."
            return [finding("fail", FindingCode.DOES_NOT_RUN, message)]
        if not problems and not _is_saved_from(theirs, candidate):
            problems = list(_compare_files(reference, candidate, "warn"))
    if not problems:
        return of_settings
    severity, problem = next((each for each in problems if each[0] == "fail"), problems[0])
    message = f"{problem}; copy the reference's files over."
    return [finding(severity, FindingCode.TOKENIZER_DIFFERS, message)]


def _default_tokens(tokenizer: Any, folder: Path) -> set[str]:
    """Returns the tokens that the class has appended by default, and that stand in no file."""
    written = b"".join(file.read_bytes() for file in folder.iterdir())
    special = (token for token in tokenizer.all_special_tokens if token.isascii())
    return {token for token in special if json.dumps(token)[1:-1].encode() not in written}


def _longest_text(tokenizer: Any, folder: Path) -> Any:
    """Returns an embedder's own limit on tokens, or else the tokenizer's."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads((folder / EMBEDDER_SETTINGS_NAME).read_text())["max_seq_length"])
    return tokenizer.model_max_length


def _compare_loaded(theirs: Any, ours: Any, defaults: set[str]) -> Iterator[Problem]:
    our_ids = ours.get_vocab()
    defaults = defaults - our_ids.keys()
    their_ids = {token: n for token, n in theirs.get_vocab().items() if token not in defaults}
    if lost := [token for token, number in their_ids.items() if our_ids.get(token) != number]:
        token = min(lost, key=their_ids.__getitem__)
        yield "fail", f"The tokenizer lacks the token {_shown(token)}, or gives it another id"
    added = [t.content for t in theirs.added_tokens_decoder.values() if t.content not in defaults]
    extra = [t.content for t in ours.added_tokens_decoder.values() if t.content not in their_ids]

    every_id = [[number] for number in sorted(their_ids.values())]
    ordinary = [*evaluation_text().split("\n\n"), *added]
    unusual = [*_UNUSUAL_TEXTS, *(f"a {token} b{token}c" for token in added), *extra]
    # Every merge makes one token, so each token's own text shows whether its merge is there.
    unusual += theirs.batch_decode(every_id)
    if type(theirs) is not type(ours) and "\u2581" in their_ids:
        # transformers' classes and SentencePiece disagree on the space before a text's first word.
        ordinary = [text.lstrip(" ") for text in ordinary]
        unusual = [t.lstrip(" ") for t in unusual if not any(token in t for token in added)]
    trials: list[tuple[Severity, list[str]]] = [("fail", ordinary), ("warn", unusual)]
    for severity, texts in trials:
        ids, found = (each(texts, add_special_tokens=False)["input_ids"] for each in (theirs, ours))
        if text := _first_difference(texts, ids, found):
            yield severity, f"The tokenizer gives other ids than the reference's for {text}"
        if problem := _decoding_difference(theirs, ours, ids, skips_special=False):
            yield severity, problem
    if problem := _decoding_difference(theirs, ours, every_id, skips_special=True):
        yield "warn", problem
    if changed := list(differences(_framing(theirs), _framing(ours))):
        yield "warn", f"The tokenizer differs from the reference's ({describe(changed)})"


def _decoding_difference(
    theirs: Any, ours: Any, ids: list[list[int]], skips_special: bool
) -> str | None:
    decoded = (each.batch_decode(ids, skip_special_tokens=skips_special) for each in (theirs, ours))
    for expected, found in zip(*decoded, strict=True):
        if expected != found:
            return f"The tokenizer decodes {_shown(expected)} as {_shown(found)}"
    return None


def _framing(tokenizer: Any) -> dict[str, Any]:
    """Returns what the tokenizer puts around a text."""
    return {
        "eos_token_id": tokenizer.eos_token_id,
        "what it makes of one text": tokenizer("a")["input_ids"],
    }


def _compare_settings(theirs: Any, ours: Any) -> list[Finding]:
    """Compares what serves pairs, batches and overlong texts. Any token may pad, or begin to."""

    def settings(tokenizer: Any) -> dict[str, Any]:
        roles = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in _ROLES}
        return roles | {
            "what it makes of two": dict(tokenizer("a", "b", return_attention_mask=False)),
            "model_max_length": min(tokenizer.model_max_length, 1 << 40),
            "truncation_side": tokenizer.truncation_side,
            "padding_side": tokenizer.padding_side,
            "can pad": None not in (theirs.pad_token_id, tokenizer.pad_token_id),
        }

    if not (changed := list(differences(settings(theirs), settings(ours)))):
        return []
    message = f"The tokenizer's settings differ ({describe(changed)}); is this meant?"
    return [finding("warn", FindingCode.TOKENIZER_SETTINGS_DIFFER, message)]


def _is_saved_from(loaded: Any, candidate: Path) -> bool:
    """Returns whether the file holds the pipeline that the class built, and so would save."""
    file = candidate / "tokenizer.json"
    if not file.exists() or not hasattr(loaded, "backend_tokenizer"):
        return False
    with suppress(CannotRun), attempt("it does not work"):
        theirs = tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str())
        ours = tokenizers.Tokenizer.from_file(str(file))
        return not any(_compare_pipelines(theirs, ours, "warn"))
    return False


def _compare_files(reference: Path, candidate: Path, severity: Severity) -> Iterator[Problem]:
    """Compares tokenizer.json itself, which other runtimes read, and some classes pass over."""
    files = [folder / "tokenizer.json" for folder in (reference, candidate)]
    if not all(file.exists() for file in files):
        return
    # The check of the tokenizer by itself names a file that is broken.
    with suppress(CannotRun), attempt("it does not work"):
        theirs, ours = (tokenizers.Tokenizer.from_file(str(file)) for file in files)
        yield from _compare_pipelines(theirs, ours, severity)


def _compare_pipelines(theirs: Any, ours: Any, severity: Severity) -> Iterator[Problem]:
    for tokenizer in (theirs, ours):
        tokenizer.no_truncation()
        tokenizer.no_padding()

    def round_trip(tokenizer: Any) -> Iterable[Any]:
        ids = [each.ids for each in tokenizer.encode_batch(texts, add_special_tokens=False)]
        return zip(ids, tokenizer.decode_batch(ids), strict=True)

    added = [token.content for token in theirs.get_added_tokens_decoder().values()]
    texts = [*evaluation_text().split("\n\n"), *_UNUSUAL_TEXTS, *added]
    if text := _first_difference(texts, round_trip(theirs), round_trip(ours)):
        yield severity, f"tokenizer.json, read directly, treats {text} unlike the reference's"
    elif (expected := theirs.encode("").tokens) != (found := ours.encode("").tokens):
        yield "warn", f"tokenizer.json adds {found} to each text, and the reference's {expected}"


def _first_difference(texts: list[str], theirs: Iterable[Any], ours: Iterable[Any]) -> str | None:
    results = zip(texts, theirs, ours, strict=True)
    return next((_shown(text) for text, expected, found in results if expected != found), None)


def _shown(text: str) -> str:
    return repr(text[:_MAX_SHOWN_CHARACTERS]) + ("…" if len(text) > _MAX_SHOWN_CHARACTERS else "")
