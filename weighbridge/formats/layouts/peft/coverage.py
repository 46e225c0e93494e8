"""Finds a tensor of the base that an adapter's config promises to change, and it does not."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from weighbridge.families.roles import kind_of, module_of
from weighbridge.formats.layouts.peft.places import Places
from weighbridge.formats.layouts.peft.settings import Settings, ends_in_any, matching

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def left_out(
    uri: str,
    settings: Settings,
    adapted: Mapping[str, str],
    changed: Iterable[str],
    untouched: Sequence[str],
    places: Places,
) -> Iterator[str]:
    """`adapted` has the adapter's name of each stored weight that has a LoRA."""

    def loaded(name: str) -> str:
        return module_of(places.parameters(name)[0])

    weights = [name for name in untouched if name.endswith(".weight") and ".experts." not in name]
    modules = {name: loaded(name) for name in weights}
    # An adapter of a model with fewer layers lacks the peers of the layers that it has.
    examples = {kind_of(name): module for name, module in adapted.items()}
    peers = {
        _renumbered(examples[kind], name): name
        for name in weights
        if (kind := kind_of(name)) in examples
    }
    yield from (peers[module] for module in _chosen(uri, settings, settings.target_modules, peers))
    if isinstance(settings.target_modules, list):
        had = [*adapted.values(), *(loaded(name) for name in adapted)]
        unmet = _unmet(settings.target_modules, had)
        blocks = {_block(name) for name in adapted} - {""}
        beside = {modules[name]: name for name in weights if _block(name) in blocks}
        yield from (beside[module] for module in _chosen(uri, settings, unmet, beside))
    saved = [loaded(name) for name in changed]
    unsaved = _unmet(settings.modules_to_save or (), saved)
    yield from (name for name in weights if ends_in_any(modules[name], unsaved))


def _unmet(endings: Iterable[str], modules: Sequence[str]) -> list[str]:
    return [each for each in endings if not any(ends_in_any(name, [each]) for name in modules)]


def _chosen(
    uri: str, settings: Settings, targets: list[str] | str | None, modules: Collection[str]
) -> Iterator[str]:
    """Yields the modules to which PEFT would give a LoRA."""
    layers = settings.layers_to_transform
    numbers = [str(number) for number in ([layers] if isinstance(layers, int) else layers or ())]
    wanted = matching(uri, targets, modules) - matching(uri, settings.exclude_modules, modules)
    for module in sorted(wanted):
        if not numbers or next(iter(_NUMBER.findall(module)), None) in numbers:
            yield module


def _renumbered(module: str, peer: str) -> str:
    numbers = iter(_NUMBER.findall(peer))
    return _NUMBER.sub(lambda own: next(numbers, own[0]), f"{module}.")[:-1]


def _block(name: str) -> str:
    return name[: found.end()] if (found := _NUMBER.search(name)) else ""
