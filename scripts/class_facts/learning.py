"""Learns one class's facts: it guesses them from one build, and tries to refute them with others.

A setting whose change refutes a fact becomes a guard of that fact. So does a setting that cannot
be varied, such as a string, for the facts of the modules that read it.
"""

import random
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

import diffusers
import torch
import transformers

from scripts.class_facts.describing import describe, trimmed
from scripts.class_facts.guessing import best, companions, guess, needed_under_flag, refuted_by
from scripts.class_facts.tracing import build, default_settings, parts_of
from scripts.class_facts.varying import changed, other_values, shrunk, with_tying
from weighbridge.families.catalog import FAMILIES
from weighbridge.families.class_facts import (
    INDEX,
    LABELS,
    Fact,
    Settings,
    part_of,
    paths_in,
    unnumbered,
)

_HEADS = {"head_dim": 96, "num_key_value_heads": 8}
_MIXED_BUILDS = 12
_LABELS = 37


def learn(model_class):
    deep = with_tying(default_settings(model_class), False)
    if "backbone_config" in deep:
        raise ValueError("its sizes follow its backbone's outputs, which are not studied")
    # Some classes cannot be built from their own defaults, which leave these out.
    unset = {key: value for key, value in _HEADS.items() if deep.get(key, value) is None}
    first = build_or_none(model_class, shrunk(deep), notes_readers=True)
    first = first or build_or_none(model_class, shrunk(deep | unset), notes_readers=True)
    first = first or build(model_class, deep, notes_readers=True)
    first.namings = [first.loaded_shapes(), first.saved_shapes()]
    known = study(model_class, first, deep)
    # Many classes take a `head_dim` that their configs do not declare, and real configs set one.
    for path in [p for p, v in known.studied.items() if p.endswith("head_dim") and v is None]:
        settings = changed(first.settings, path, 48)
        if second := build_or_none(model_class, settings, notes_readers=True):
            more = study(model_class, second, deep)
            facts = [fact for fact in more.facts if path in paths_in(fact.formula)]
            known = replace(known, facts=[*known.facts, *facts])
    return trimmed(replace(known, relatives=dict(relatives(known, model_class, first))))


def study(model_class, first, deep):
    known = describe(model_class, first)
    guesses = guess(known, first)
    first_names, trials = set(known.names), list(vary(known, model_class, first, deep))
    variations = defaultdict(list)
    for path, other, built in trials:
        variations[path].append(other)
        known.names.update(map(unnumbered, built.namings[0]))
    guesses += [*companions(guesses, [first, *(built for _, _, built in trials)])]
    guesses += [Fact("unused", name) for name in sorted(known.names - first_names)]
    guards = {number: set() for number in range(len(guesses))}

    def guard_parts(guard, modules):
        prefixes = prefixes_of(modules, first.model)
        for number in guards:
            if is_inside(guesses[number].name, prefixes):
                guards[number].add(guard)

    for number in refuted_by(known, guesses, first):
        del guards[number]
    for path, _, built in trials:
        for number in refuted_by(known, guesses, built) & guards.keys():
            guards[number].add(path)
    for path, value in known.studied.items():
        if path.endswith("model_type"):
            continue
        if isinstance(value, list) and {type(entry) for entry in value} == {str}:
            guard_parts(f"{path}[]", first.readers[path])
        elif not variations.get(path) or is_stuck(value, variations[path]):
            guard_parts(path, first.readers[path])
        elif isinstance(value, list) and [] not in variations[path]:
            # Its length may be that of a list of modules.
            lists = lists_of_length(len(value), first.readers[path])
            for prefix in prefixes_of(lists, first.model):
                for number in guards:
                    fact = guesses[number]
                    entry = "".join(fact.name.split(".")[len(prefix) :][:1])
                    if fact.kind == "needed" and entry.isdigit() and is_inside(fact.name, [prefix]):
                        guards[number].add(path)
    for prefix, part in interchangeable_parts(first):
        holders = [m for m in first.model.modules() if getattr(m, "config", None) is part]
        guard_parts(f"{prefix}model_type", holders or [first.model])

    # A formula may match a size by chance, unless it went on matching as its settings changed.
    tried = [n for n in guards if all(variations.get(p) for p in paths_in(guesses[n].formula))]
    facts = best([replace(guesses[number], guards=sorted(guards[number])) for number in tried])
    for path, other, built in trials:
        if type(other) is bool and known.studied[path] is (not other):
            facts += needed_under_flag(known, facts, path, built, first_names)
    chance = random.Random(0)
    for _ in range(_MIXED_BUILDS):
        settings = first.settings
        for path in chance.sample(sorted(variations), min(4, len(variations))):
            settings = changed(settings, path, chance.choice(variations[path]))
        if built := build_or_none(model_class, settings):
            wrong = refuted_by(known, facts, built)
            facts = [fact for number, fact in enumerate(facts) if number not in wrong]
    return replace(known, facts=facts)


def vary(known, model_class, first, deep):
    """Yields each setting's path with another value, and the build that has that value."""
    for path, value in known.studied.items():
        others = other_values(path, value, Settings(known, deep).value(path))
        for other in () if path.endswith("model_type") else others:
            settings = changed(first.settings, path, other)
            built = build_or_none(model_class, settings, (path, other))
            # A list may have had the length of the layers by chance.
            if not built and (alone := changed(first.settings, path, other, False)) != settings:
                built = build_or_none(model_class, alone, (path, other))
            if built:
                built.model = None
                yield path, other, built


def lists_of_length(length, holders):
    modules = (module for holder in holders for module in holder.modules())
    return [m for m in modules if isinstance(m, torch.nn.ModuleList) and abs(len(m) - length) < 2]


def relatives(known, model_class, first):
    """Yields each other class of the family, with how it differs from the studied one."""

    def with_labels(name, count):
        labels = {"id2label": {str(n): str(n) for n in range(count)}, "label2id": {}}
        return build_or_none(getattr(transformers, name, None), first.settings | labels)

    for name in sorted(classes_of(first.settings.get("model_type")) - {model_class.__name__}):
        built, with_few = with_labels(name, _LABELS), with_labels(name, 2)
        if built is None or with_few is None:
            continue
        state = built.model.state_dict()
        shapes = {known.loaded_name(each): tuple(value.shape) for each, value in state.items()}
        refuted = {part_of(known.facts[n].name) for n in refuted_by(known, known.facts, built)}
        lacks = refuted | {*map(part_of, known.names)} - {*map(part_of, shapes)}
        adds = {n for n in map(unnumbered, shapes) if n not in known.names or part_of(n) in lacks}
        # Only a head's last layer is sure to be there, whatever the settings.
        path, size = (
            ("vocab_size", first.settings.get("vocab_size")) if "CTC" in name else (LABELS, _LABELS)
        )
        heads = [n for n in sorted(adds) if shapes.get(n, ())[:1] == (size,)]
        heads = sorted({*heads} & {*map(known.loaded_name, with_few.model.state_dict())})
        facts = [fact for n in heads for fact in (["needed", n, path], ["size", n, path])]
        yield name, {"lacks": sorted(lacks), "adds": sorted(adds), "facts": facts}


def classes_of(family):
    mappings = vars(transformers.models.auto.modeling_auto)
    named = (each.get(family, ()) for key, each in mappings.items() if key.endswith("_NAMES"))
    return {name for each in named for name in ([each] if type(each) is str else each)}


def is_stuck(value, others):
    """Returns whether no build had other entries in this list, so nothing shows their effect."""
    return (
        isinstance(value, list)
        and not any(set(other) - set(value) - {0} for other in others)
        and bool(value)
    )


def interchangeable_parts(built):
    """Yields the configs inside a config that may be of any family, as LLaVA's language model."""
    parts = dict(parts_of(built.model.config))
    for prefix, part in parts.items():
        for key, config_class in getattr(part, "sub_configs", {}).items():
            if config_class is transformers.AutoConfig and f"{prefix}{key}." in parts:
                yield f"{prefix}{key}.", parts[f"{prefix}{key}."]


def build_or_none(*arguments, **options):
    with suppress(Exception):
        built = build(*arguments, **options)
        built.namings = [built.loaded_shapes()]
        if options or built.has_joinings():
            built.namings.append(built.saved_shapes())
        return built


def prefixes_of(modules, model):
    found = {id(module) for module in modules}
    named = model.named_modules(remove_duplicate=False)
    return [name.split(".") if name else [] for name, module in named if id(module) in found]


def is_inside(name, prefixes):
    words = name.split(".")
    return any(
        len(prefix) <= len(words)
        and all(word in (part, INDEX) for part, word in zip(prefix, words, strict=False))
        for prefix in prefixes
    )


def studied_classes():
    """Returns each family's fullest class, by the family's name."""
    auto = transformers.models.auto.modeling_auto
    names = {}
    for mapping in (
        auto.MODEL_MAPPING_NAMES,
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
        auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ):
        names |= {
            family: (transformers, name) for family, name in mapping.items() if type(name) is str
        }
    others = ("DiTTransformer2DModel", "SanaTransformer2DModel", "UNet2DModel")
    diffusion = [name for name, family in FAMILIES.items() if family.kind == "diffusion"]
    return names | {name: (diffusers, name) for name in (*diffusion, *others)}
