"""Checks that a model stops where its config, tokenizer and chat template say that a text ends."""

from weighbridge.checkpoint import CONFIG_NAME, Checkpoint
from weighbridge.checkpoint.embedder import MODULES_NAME
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.catalog import generates_tokens
from weighbridge.quality.chat_templates import turn_enders
from weighbridge.quality.vocabulary import GENERATION_NAME, Vocabulary, as_ids


def check_stop_tokens(
    checkpoint: Checkpoint, candidate: Vocabulary, reference: Vocabulary | None
) -> list[Finding]:
    """`reference` is None unless it is another checkpoint than the job's source."""
    is_embedder = MODULES_NAME in checkpoint.side_files
    if is_embedder or not generates_tokens(checkpoint) or candidate.stop_ids is None:
        return []
    home = GENERATION_NAME if GENERATION_NAME in checkpoint.side_files else CONFIG_NAME
    problem = _disagreement(checkpoint, candidate)
    theirs, ours = reference.stop_ids if reference else None, candidate.stop_ids
    if theirs is not None and theirs != ours:
        # A GGUF has room for only some of a model's stop tokens.
        never_stops = (
            theirs - ours and (problem or not theirs & ours) and checkpoint.format != "gguf"
        )
        return [stop_tokens_differ(theirs, ours, home, bool(never_stops))]
    if problem is None:
        return []
    message = (
        f"The model stops at the tokens {sorted(ours)}, but {problem}; "
        f"mend `eos_token_id` in {home}, unless this is a base model that is not meant to chat."
    )
    is_inherited = reference is not None and turn_enders(reference) == turn_enders(candidate)
    return [finding("info" if is_inherited else "warn", FindingCode.STOP_TOKENS_DISAGREE, message)]


def stop_tokens_differ(theirs: set[int], ours: set[int], home: str, never_stops: bool) -> Finding:
    message = (
        f"The model stops at the tokens {sorted(ours)}, and the reference at {sorted(theirs)}; "
        f"copy `eos_token_id` into {home}."
    )
    return finding("fail" if never_stops else "warn", FindingCode.STOP_TOKENS_DIFFER, message)


def _disagreement(checkpoint: Checkpoint, vocabulary: Vocabulary) -> str | None:
    """Returns a clause on the first file that ends a text with a token that stops nothing."""
    stops, rows = vocabulary.stop_ids or set(), vocabulary.embedding_rows
    if rows is not None and stops and not any(0 <= number < rows for number in stops):
        return f"it has only {rows} tokens"
    enders = turn_enders(vocabulary)
    if enders and stops.isdisjoint(enders.values()):
        token, number = next(iter(enders.items()))
        return f"its chat template ends a turn with {token!r} ({number})"
    if enders:
        return None
    token = vocabulary.named_token("eos_token") or ""
    if token and (end := vocabulary.id_of(token)) is not None and end not in stops:
        return f"its tokenizer ends a text with {token!r} ({end})"
    if not stops and (declared := as_ids(checkpoint.setting("eos_token_id"))):
        return f"{CONFIG_NAME} names {sorted(declared)}"
    return None
