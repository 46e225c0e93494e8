"""Checks the settings by which a model is chosen, built, sampled from and stopped."""

from collections.abc import Iterator

from weighbridge.checkpoint import CONFIG_NAME, Checkpoint
from weighbridge.checkpoint.embedder import MODULES_NAME
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.catalog import architecture_of, family_name, generates_tokens
from weighbridge.families.class_facts import facts_of
from weighbridge.quality.chat_templates import turn_enders
from weighbridge.quality.names_and_shapes import has_own_code
from weighbridge.quality.vocabulary import GENERATION_NAME, Vocabulary, as_ids, read_side_file

_MODEL_DTYPES = ("auto", "bfloat16", "float16", "float32", "float64", "half", "float", "double")


def check_stop_tokens(
    checkpoint: Checkpoint, candidate: Vocabulary, reference: Vocabulary | None
) -> list[Finding]:
    """Checks that the model stops where its config, tokenizer and chat template end a text."""
    is_embedder = MODULES_NAME in checkpoint.side_files
    if is_embedder or not generates_tokens(checkpoint) or candidate.stop_ids is None:
        return []
    place = GENERATION_NAME if GENERATION_NAME in checkpoint.side_files else CONFIG_NAME
    problem = _disagreement(checkpoint, candidate)
    theirs, ours = reference.stop_ids if reference else None, candidate.stop_ids
    if theirs is not None and theirs != ours:
        has_lost_some = checkpoint.rules.holds_all_stop_tokens and bool(theirs - ours)
        never_stops = has_lost_some and (problem is not None or theirs.isdisjoint(ours))
        return [stop_tokens_differ(theirs, ours, place, never_stops)]
    if problem is None:
        return []
    message = (
        f"The model stops at the tokens {sorted(ours)}, but {problem}; "
        f"mend `eos_token_id` in {place}, unless this is a base model that is not meant to chat."
    )
    is_inherited = reference is not None and turn_enders(reference) == turn_enders(candidate)
    return [finding("info" if is_inherited else "warn", FindingCode.STOP_TOKENS_DISAGREE, message)]


def stop_tokens_differ(theirs: set[int], ours: set[int], place: str, never_stops: bool) -> Finding:
    message = (
        f"The model stops at the tokens {sorted(ours)}, and the reference at {sorted(theirs)}; "
        f"copy `eos_token_id` into {place}."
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


def check_class_settings(checkpoint: Checkpoint) -> list[Finding]:
    problems = [f"{CONFIG_NAME} {problem}." for problem in _class_problems(checkpoint)]
    sampling = read_side_file(checkpoint, GENERATION_NAME)
    if sampling.get("do_sample") and sampling.get("temperature") == 0:
        problems.append(f"{GENERATION_NAME} samples at temperature 0, which `generate` refuses.")
    return [finding("warn", FindingCode.INVALID_CONFIG, problem) for problem in problems]


def _class_problems(checkpoint: Checkpoint) -> Iterator[str]:
    architecture, facts = architecture_of(checkpoint), facts_of(checkpoint)
    dtype = checkpoint.setting("dtype") or checkpoint.setting("torch_dtype")
    if isinstance(dtype, str) and dtype not in _MODEL_DTYPES:
        yield f"names the dtype {dtype!r}, in which no model can be built; name that of its norms"
    if not architecture or has_own_code(checkpoint):
        return
    if family_name(checkpoint) == "unnamed":
        yield "has no `model_type`, so transformers finds no class for it; copy that over"
    classes = (facts.name, *facts.relatives) if facts else ()
    # Training wrappers save the name of the subclass that they made.
    stock = next(filter(architecture.endswith, classes), None)
    if stock and architecture not in classes:
        yield f"names the class {architecture}, which no runtime knows; name {stock}"
