"""Guesses facts from builds of a class, and tells which of them a build refutes."""

import re
from collections import defaultdict
from dataclasses import replace

from scripts.class_facts.varying import is_count
from weighbridge.families.class_facts import INDEX, Fact, Settings, paths_in, unnumbered
from weighbridge.families.class_fit import LoadedNames

_MAX_TENSORS = 700


def needed_under_flag(known, facts, path, built, first_names):
    """Returns the biases that the flag's other value adds, each under its weight's guards."""
    added = set(map(unnumbered, built.namings[0])) - first_names
    guesses = [
        replace(fact, name=bias, guards=[*fact.guards, f"!{path}"])
        for fact in facts
        if fact.kind == "needed" and fact.name.endswith(".weight") and path not in fact.guards
        if unnumbered(bias := fact.name.removesuffix("weight") + "bias") in added
    ]
    wrong = refuted_by(known, guesses, built)
    return [fact for number, fact in enumerate(guesses) if number not in wrong]


def refuted_by(known, facts, built):
    settings = Settings(known, built.settings)
    views = [LoadedNames(known, shapes, is_tied=False) for shapes in built.namings]
    return {
        number
        for number, fact in enumerate(facts)
        if settings.applies(fact) and any(any(view.misfits(fact, settings)) for view in views)
    }


def guess(known, built):
    """Returns every fact that one build suggests, with each formula that gives a size."""
    loaded = built.loaded_shapes()
    if len(loaded) > _MAX_TENSORS:
        raise ValueError("too large to study")
    formulas_of = {
        size: [each for each in formulas if set(paths_in(each)) <= known.studied.keys()]
        for size, formulas in built.formulas.items()
    }
    parts = {known.loaded_name(name): shape for name, shape in built.saved_shapes().items()}
    shapes = {name: shape for name, shape in parts.items() if known.joined(name)} | loaded
    numbers = defaultdict(set)
    for words in (name.split(".") for name in shapes):
        for place, word in enumerate(words):
            if word.isdigit():
                numbers[".".join(words[:place])].add(int(word))

    def counts(prefix):
        formulas = formulas_of.get(len(numbers[prefix]), [])
        is_whole = prefix and max(numbers[prefix]) == len(numbers[prefix]) - 1
        return [f for f in formulas if is_whole and any(map(is_count, paths_in(f)))]

    def general(name):
        words = name.split(".")
        return ".".join(
            INDEX if word.isdigit() and counts(".".join(words[:place])) else word
            for place, word in enumerate(words)
        )

    facts = [Fact("count", general(name), each) for name in numbers for each in counts(name)]
    lists = {general(name).rpartition(INDEX)[0] for name in loaded}
    optional = getattr(built.model, "_keys_to_ignore_on_load_missing", None) or ()
    for name, shape in shapes.items():
        is_needed = name in loaded or general(name).rpartition(INDEX)[0] not in lists
        if is_needed and not any(re.search(p, name) for p in optional):
            facts.append(Fact("needed", general(name)))
        if known.loaded_name(name) != name or name in known.joined(name):
            continue  # No other build would show its size, and so none could refute it.
        for axis, size in enumerate(shape):
            formulas = [size, *formulas_of.get(size, [])]
            facts += [Fact("size", general(name), formula, axis) for formula in formulas]
    return list({repr(fact): fact for fact in facts}.values())


def companions(guesses, builds):
    """Yields a fact for each tensor that only some layers have, beside one that goes with it."""
    needed = {unnumbered(f.name): f.name for f in guesses if f.kind == "needed" and INDEX in f.name}
    layers_of, layers_in = defaultdict(set), defaultdict(set)
    for number, built in enumerate(builds):
        for name in built.namings[0]:
            if general := needed.get(unnumbered(name)):
                outer = general.rpartition(INDEX)[0]
                layer = number, *name.split(".")[: outer.count(".") + 1]
                layers_of[outer, general].add(layer)
                layers_in[outer].add(layer)
    groups = defaultdict(list)
    for (outer, general), layers in sorted(layers_of.items()):
        if layers != layers_in[outer]:
            groups[frozenset(layers)].append(general)
    for group in groups.values():
        for name, beside in zip(group, [*group[1:], group[0]], strict=True):
            if name != beside:
                yield Fact("needed", name, beside=beside)


def best(facts):
    """Keeps one formula for each size: the one that depends least on the studied values."""
    chosen = {}
    for fact in sorted(
        facts, key=lambda f: (len(f.guards), type(f.formula) is not int, len(str(f.formula)))
    ):
        if not set(paths_in(fact.formula)) & set(fact.guards):
            chosen.setdefault((fact.kind, fact.name, fact.axis, fact.beside), fact)
    return [chosen[key] for key in sorted(chosen)]
