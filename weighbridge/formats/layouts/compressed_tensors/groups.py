"""Which modules a compressed-tensors config quantizes, and under which of its groups."""

import re
from collections.abc import Callable, Sequence

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.refusals import inconsistent, listed_modules, unsupported
from weighbridge.families.class_facts import module_names
from weighbridge.families.experts import expert_stack_of
from weighbridge.families.expressions import match_expressions
from weighbridge.families.roles import module_of, without_prefix
from weighbridge.formats.layouts.exclusions import with_other_names
from weighbridge.formats.layouts.layout import Declares


def targets_of(source: Checkpoint, weights: Sequence[Tensor]) -> list[str]:
    """Returns patterns that match these weights' modules, and no others, in every runtime.

    Runtimes give a class and a name different precedence, so a mix can have no `Linear`.
    """
    # The first expert stands for its stack.
    own = (w for w in weights if not (s := expert_stack_of(w.name)) or f"{s}.0." in w.name)
    names = with_other_names(source, [module_of(weight.name) for weight in own])
    stacks = sorted({without_prefix(s) for name in names if (s := expert_stack_of(f"{name}."))})
    layers = {without_prefix(name) for name in names if not expert_stack_of(name)} - {*stacks}
    # transformers takes any pattern that spells `experts` for that of the routed ones.
    of_layers = [re.escape(name).replace("experts", "expert[s]") for name in sorted(layers)]
    of_stacks = [rf"{re.escape(stack)}(\..*)?" for stack in stacks]
    return [rf"re:(.*\.)?{pattern}$" for pattern in (*of_stacks, *of_layers)]


def group_finder(stored: Checkpoint, declared: Config) -> Callable[[Sequence[str]], Config | None]:
    """A group that targets a module by name wins over one that targets its class."""
    groups = declared.get("config_groups")
    if not isinstance(groups, dict) or not groups:
        raise unsupported(stored, "is compressed by compressed-tensors with no `config_groups`")
    for group in groups.values():
        if not isinstance(group, dict) or not isinstance(group.get("weights"), dict):
            raise unsupported(stored, "has a compressed-tensors group that quantizes no weights")
    targets = [listed_modules(stored, group, "targets") for group in groups.values()]
    general = next((g for g in groups.values() if "Linear" in (g.get("targets") or ())), None)
    named = list(zip(_named_modules(stored, targets), groups.values(), strict=True))
    return lambda names: next((g for modules, g in named if not modules.isdisjoint(names)), general)


def quantized_modules(stored: Checkpoint, declared: Config) -> Declares:
    [ignored] = _named_modules(stored, [listed_modules(stored, declared, "ignore")])
    group_of = group_finder(stored, declared)
    return lambda names: ignored.isdisjoint(names) and group_of(names) is not None


def _named_modules(stored: Checkpoint, lists: Sequence[Sequence[str]]) -> list[set[str]]:
    """Returns for each list the modules that it names, outright or by a `re:` pattern."""
    expressions = [pattern for listed in lists for pattern in listed if pattern.startswith("re:")]
    names = module_names(stored)
    holders = {name.rpartition(".")[0] for name in stored.tensors} if expressions else ()
    modules = {name for module in holders for name in names(module)}
    matched = match_expressions(
        expressions, list(modules), lambda problem: inconsistent(stored, f"its config's {problem}")
    )
    return [set(listed).union(*(matched.get(p, ()) for p in listed)) for listed in lists]
