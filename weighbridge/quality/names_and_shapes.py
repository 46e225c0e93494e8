"""Holds a checkpoint's names and shapes to its config, from headers and without torch."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from packaging.version import InvalidVersion, Version

from weighbridge.checkpoint import CONFIG_NAME, Checkpoint
from weighbridge.checkpoint.embedder import MODULES_NAME
from weighbridge.contract.finding_codes import Cause, FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.catalog import architecture_of, family_of
from weighbridge.families.class_facts import (
    INDEX,
    ClassFacts,
    Fact,
    Settings,
    facts_of,
    paths_in,
    unnumbered,
)
from weighbridge.families.class_fit import LoadedNames, Misfit
from weighbridge.families.drafts import declares_drafts, is_past_last_layer

UNUSED_IN_INFERENCE = re.compile(r"\b(mask_token|masked_spec_embed|num_batches_tracked|pooler)\b")
MAX_FINDINGS = 30
REBUILT = re.compile(r".*(rotary_emb\.inv_freq|position_ids|\.attn\.bias|\.masked_bias)")
"""Models rebuild these tensors, so exporters keep or drop them as they like."""

_PRETRAINING_HEAD = re.compile(r"\b(pooler|seq_relationship)\b")

# Training tools put these into names, and no loader takes them out.
_WRAPPER = re.compile(
    r"(?<![^.])(_orig_mod|_\w+_wrapped_module|base_layer|lora_\w+|modules_to_save)\."
    r"|^(module|base_model\.model)\."
)
_WITH_WHOLE_BODY = re.compile(r"(?<!Encoder)(?<!Decoder)Model$|For[A-Z]")
_COUNT = re.compile(r"(\w+_)?(layers?|depth|blocks|labels|experts)")
_MAX_COUNT = 100_000
# Runtimes take experts under several names, and scales that are no part of the class.
_MAY_BE_SURPLUS = re.compile(r"\.experts\.|_scale|scale_|inv_freq|num_batches_tracked")


def check_names_and_shapes(checkpoint: Checkpoint) -> list[Finding]:
    facts = facts_of_architecture(checkpoint)
    is_studied = is_of_studied_class(checkpoint)
    findings = list(_wrappers(checkpoint, facts))
    if facts and not findings and not names_only_family(checkpoint):
        findings = _misfits(checkpoint, facts)
        findings += _surplus(checkpoint, facts) if is_studied and not findings else []
        findings += _experts_under_two_prefixes(checkpoint, facts)
    if not is_studied:
        findings = list(map(_unconfirmed, findings))
    named = {each.tensor for each in findings}
    emptied = [each for each in _emptied(checkpoint) if each.tensor not in named]
    return [*absurd_counts(checkpoint), *findings, *emptied][:MAX_FINDINGS]


def is_of_studied_class(checkpoint: Checkpoint) -> bool:
    """Returns False for own code or a newer library, which may want other tensors and settings."""
    facts = facts_of(checkpoint)
    return facts is not None and not has_own_code(checkpoint) and not _is_newer(checkpoint, facts)


def names_only_family(checkpoint: Checkpoint) -> bool:
    """Returns whether the config has no class and no size, as that of a model's part may."""
    values = (checkpoint.config or {}).values()
    return not architecture_of(checkpoint) and not any(type(v) in (int, dict) for v in values)


def has_own_code(checkpoint: Checkpoint) -> bool:
    return bool((checkpoint.config or {}).get("auto_map"))


def facts_of_architecture(checkpoint: Checkpoint) -> ClassFacts | None:
    """Returns the facts of the class that the config names, or else those of its family's."""
    facts, architecture = facts_of(checkpoint), architecture_of(checkpoint) or ""
    return facts.of_relative(architecture) if facts and architecture in facts.relatives else facts


def use_of(checkpoint: Checkpoint, facts: ClassFacts, name: str) -> Literal["none", "side", "main"]:
    """Returns whether a stored tensor serves nothing, perhaps a runtime, or perhaps the model."""
    if architecture_of(checkpoint) != facts.name or has_own_code(checkpoint):
        return "side" if UNUSED_IN_INFERENCE.search(name) and "pooler" not in name else "main"
    is_past_last = is_past_last_layer(checkpoint, name)
    if declares_drafts(checkpoint) if is_past_last else re.search("nextn|mtp", name):
        return "main" if not is_past_last and facts.knows(name) else "side"
    if facts.ignores(name) or (_PRETRAINING_HEAD.search(name) and not facts.knows(name)):
        return "none"
    return "side" if facts.lacks_part_of(name) else "main"


def absurd_counts(checkpoint: Checkpoint) -> list[Finding]:
    """Finds a count so large that merely to read the config would take the machine's memory."""

    def counts(part: Any) -> Iterator[tuple[str, int]]:
        for key, value in part.items() if isinstance(part, dict) else ():
            if type(value) is int and value > _MAX_COUNT and _COUNT.fullmatch(key):
                yield key, value
            yield from counts(value)

    limit = f"no model may have over {_MAX_COUNT:,}"
    problems = (
        f"{CONFIG_NAME} sets {key} to {value:,}" for key, value in counts(checkpoint.config)
    )
    return [finding("fail", FindingCode.CONFIG_MISMATCH, f"{p}, and {limit}") for p in problems]


def _is_newer(checkpoint: Checkpoint, facts: ClassFacts) -> bool:
    setting = checkpoint.setting
    saved_by = setting("transformers_version") or setting("_diffusers_version")
    try:
        return Version(str(saved_by)).release[:2] > Version(facts.library_version).release[:2]
    except InvalidVersion:
        return False


def _unconfirmed(found: Finding) -> Finding:
    return found.model_copy(update={"severity": "warn", "cause": Cause.UNCONFIRMED})


def _wrappers(checkpoint: Checkpoint, facts: ClassFacts | None) -> Iterator[Finding]:
    for name in checkpoint.tensors:
        if (wrapper := _WRAPPER.search(name)) and not (facts and facts.knows(name)):
            is_adapter = any(".lora_" in each for each in checkpoint.tensors)
            cure = (
                "merge the adapter (PEFT's `merge_and_unload`), and save the result"
                if is_adapter
                else "save the model without its wrapper"
            )
            message = f"{name} is named with `{wrapper[0]}`, so no loader finds it; {cure}"
            yield finding("fail", FindingCode.WRAPPED_NAMES, message, name)
            return


def _emptied(checkpoint: Checkpoint) -> Iterator[Finding]:
    for name, tensor in checkpoint.tensors.items():
        if tensor.shape == (0,) and name.endswith(".weight"):
            message = f"{name} is empty; gather a sharded model's weights before you save it"
            yield finding("fail", FindingCode.WRONG_SHAPE, message, name)


def _misfits(checkpoint: Checkpoint, facts: ClassFacts) -> list[Finding]:
    settings = Settings(facts, checkpoint.config or {})
    shapes = {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
    loaded = LoadedNames(facts, shapes, settings.may_tie())
    findings: dict[str, Finding] = {}
    # A config may give single layers settings of their own, of which the facts know nothing.
    has_uneven_layers = bool(checkpoint.setting("per_layer_config"))
    for fact in filter(settings.applies, _facts_for_architecture(checkpoint, facts)):
        if has_uneven_layers and INDEX in fact.name:
            continue
        for misfit in loaded.misfits(fact, settings):
            if len(findings) < MAX_FINDINGS and not _is_harmless(checkpoint, misfit):
                key = "unused" if fact.kind == "unused" else misfit.name  # One is enough.
                findings.setdefault(key, _explain(checkpoint, settings, misfit))
    if prefixed := _stray_prefix(checkpoint, facts):
        severity = {"severity": "fail" if findings else "warn"}
        return [prefixed.model_copy(update=severity), *findings.values()]
    return list(findings.values())


def _facts_for_architecture(checkpoint: Checkpoint, facts: ClassFacts) -> list[Fact]:
    """Returns the facts that hold for the named class, whose head and body may differ."""
    architecture = architecture_of(checkpoint) or ""
    is_embedder = MODULES_NAME in checkpoint.side_files and "Classification" not in architecture
    if architecture == facts.name and not is_embedder:
        return list(facts.facts)
    body = [fact for fact in facts.facts if fact.name.startswith(f"{facts.body}.")]
    if facts.shares_body and (not architecture or _WITH_WHOLE_BODY.search(architecture)):
        return body or [fact for fact in facts.facts if facts.name.endswith("Model")]
    return [fact for fact in body or facts.facts if fact.kind == "size"]


def _is_harmless(checkpoint: Checkpoint, misfit: Misfit) -> bool:
    if misfit.fact.kind == "needed":
        return bool(UNUSED_IN_INFERENCE.search(misfit.name))
    if misfit.fact.kind == "unused":
        return bool(_MAY_BE_SURPLUS.search(misfit.name)) or misfit.name == unnumbered(misfit.name)
    is_surplus = misfit.fact.kind == "count" and misfit.found > misfit.expected
    is_decoder = misfit.name.endswith(("model.layers", "transformer.h"))
    return is_surplus and is_decoder and declares_drafts(checkpoint)


def _explain(checkpoint: Checkpoint, settings: Settings, misfit: Misfit) -> Finding:
    fact, name, uri = misfit.fact, misfit.name, checkpoint.uri
    paths = list(dict.fromkeys(paths_in(fact.formula)))
    basis = ", ".join(f"{path} = {settings.value(path)}" for path in paths)
    basis = f" ({basis})" if basis else ""
    if fact.kind == "needed":
        message = f"{CONFIG_NAME} calls for {name}, and {uri} lacks it"
        return finding("fail", FindingCode.MISSING_TENSOR, message, name, Cause.CLASS_FACTS)
    if fact.kind == "unused":
        return _not_loaded(name)
    if fact.kind == "count":
        message = (
            f"{CONFIG_NAME} calls for {name}.0 to {name}.{misfit.expected - 1}{basis}, and {uri} "
            f"holds {misfit.found if misfit.found != misfit.expected else 'other numbers'}"
        )
        # A class that drops whole layers loads all the same.
        cause = Cause.CLASS_FACTS if misfit.found < misfit.expected else None
        found = finding("fail", FindingCode.CONFIG_MISMATCH, message, cause=cause)
    else:
        message = (
            f"{CONFIG_NAME} calls for a size of {misfit.expected} on axis {fact.axis} of {name}"
            f"{basis}, and it is {list(checkpoint.tensors[name].shape)}"
        )
        found = finding("fail", FindingCode.WRONG_SHAPE, message, name, Cause.CLASS_FACTS)
    # The class may know a setting that was left out by an older name.
    is_assumed = any(settings.is_assumed(path) for path in paths)
    return _unconfirmed(found) if is_assumed else found


def _surplus(checkpoint: Checkpoint, facts: ClassFacts) -> list[Finding]:
    """Finds a layer's tensor that the class has no place for, as when the config is another's."""
    has_studied_kinds = Settings(facts, checkpoint.config or {}).has_studied_kinds()
    # A relative's loader may rename its head's tensors by rules that were not studied.
    is_relative = facts.name in facts.relatives
    if architecture_of(checkpoint) != facts.name or is_relative or not has_studied_kinds:
        return []
    if family_of(checkpoint).experts and not facts.stacks:  # It was studied without its experts.
        return []
    for name in {unnumbered(name): name for name in reversed([*checkpoint.tensors])}.values():
        is_of_layer = name != unnumbered(name) and not _MAY_BE_SURPLUS.search(name)
        is_known = facts.knows(name) or facts.joined(facts.loaded_name(name)) or REBUILT.match(name)
        if is_of_layer and not is_known and use_of(checkpoint, facts, name) == "main":
            return [_not_loaded(name)]
    return []


def _experts_under_two_prefixes(checkpoint: Checkpoint, facts: ClassFacts) -> list[Finding]:
    """Finds experts under two prefixes, which the loader stacks in the order of their names."""
    experts = (name for name in checkpoint.tensors if ".experts." in name)
    stacks = {name.partition(".experts.")[0]: name for name in experts}
    seen: dict[str, str] = {}
    for name in stacks.values():
        other = seen.setdefault(facts.loaded_name(name).partition(".experts.")[0], name)
        if other != name:
            message = f"{name} and {other} have unlike prefixes, so the experts load out of order"
            return [finding("warn", FindingCode.WRAPPED_NAMES, message, name)]
    return []


def _not_loaded(name: str) -> Finding:
    message = (
        f"The model that {CONFIG_NAME} describes has no place for {name}, so it runs without it; "
        "check that the config is this model's, and has lost no setting"
    )
    return finding("warn", FindingCode.UNUSED_TENSORS, message, name, Cause.UNCONFIRMED)


def _stray_prefix(checkpoint: Checkpoint, facts: ClassFacts) -> Finding | None:
    unknown = [name for name in checkpoint.tensors if not facts.knows(name)]
    name = max(unknown, key=len, default="")  # A head's is short, and may be another class's.
    words = name.split(".")
    filled = set(map(facts.loaded_name, checkpoint.tensors)) if name else set()
    for count in range(1, len(words) - 1):
        inner = ".".join(words[count:])
        if facts.knows(inner) and facts.loaded_name(inner) not in filled:
            prefix = ".".join(words[:count])
            message = (
                f"{name} has the prefix `{prefix}.`, under which {facts.name} does not look for "
                "it; save the model itself, not what holds it"
            )
            return finding("fail", FindingCode.WRAPPED_NAMES, message, name)
    return None
