"""Finds where a checkpoint's names and shapes contradict the facts of its class."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from weighbridge.families.class_facts import INDEX, LABELS, UNKNOWN, ClassFacts, Fact, Settings

Shape = tuple[int, ...]

_EXPERT = re.compile(r".*\.experts\.\d+\.")


@dataclass(frozen=True)
class Misfit:
    fact: Fact
    name: str
    """A tensor that is stored goes by its stored name, and anything else by the class's."""

    expected: int = 0
    found: int = 0


class LoadedNames:
    """Holds stored tensors under the names that the class's loader gives them."""

    def __init__(self, facts: ClassFacts, shapes: Mapping[str, Shape], is_tied: bool) -> None:
        self._shapes = shapes
        self._stored_names: dict[str, str] = {}
        self._filled: set[str] = set()
        self._numbers: dict[str, set[int]] = defaultdict(set)
        for stored in shapes:
            name = facts.loaded_name(stored)
            joined = facts.joined(name)
            # The loader transposes some tensors under their own names, so their sizes say nothing.
            if name not in joined:
                self._stored_names[name] = stored
            self._filled.update([name, *joined])
        if is_tied:  # Any one of the tied tensors fills them all.
            self._filled.update([facts.tied[name] for name in facts.tied if name in self._filled])
            self._filled.update([name for name in facts.tied if facts.tied[name] in self._filled])
        for words in (name.split(".") for name in self._filled):
            for place, word in enumerate(words):
                if word.isascii() and word.isdigit() and len(word) < 10:
                    self._numbers[".".join(words[:place])].add(int(word))

    def misfits(self, fact: Fact, settings: Settings) -> Iterator[Misfit]:
        expected = settings.evaluate(fact.formula)
        if expected is UNKNOWN or (fact.formula == LABELS and not expected):
            return  # With no labels, some classes have no head.
        for name in self.instances(fact.name):
            if fact.kind == "needed":
                is_needed = not fact.beside or _in_layer_of(name, fact.beside) in self._filled
                if is_needed and name not in self._filled and not self._has_other_form(name):
                    yield Misfit(fact, name)
            elif fact.kind == "unused":
                if stored := self._stored_names.get(name):
                    yield Misfit(fact, stored)
            elif fact.kind == "count":
                numbers = self._numbers.get(name, ())
                is_whole = len(numbers) == expected and max(numbers, default=-1) < expected
                if not is_whole and (numbers or INDEX not in fact.name):
                    yield Misfit(fact, name, expected, len(numbers))
            elif stored := self._stored_names.get(name):
                found = self._shapes[stored][fact.axis : fact.axis + 1]
                if found != (expected,):
                    yield Misfit(fact, stored, expected, *found)

    def _has_other_form(self, name: str) -> bool:
        """Runtimes also take a stack expert by expert, and an expert under the usual names."""
        expert = _EXPERT.match(name)
        if expert and not name.endswith("_proj.weight"):
            return f"{expert[0]}down_proj.weight" in self._filled
        return name.rpartition(".")[0] in self._numbers

    def instances(self, name: str) -> Iterator[str]:
        """Yields the name with each number that is stored in the place of each INDEX."""
        before, is_listed, after = name.partition(f".{INDEX}")
        if not is_listed:
            yield name
            return
        for number in sorted(self._numbers.get(before, ())):
            yield from self.instances(f"{before}.{number}{after}")


def _in_layer_of(name: str, general: str) -> str:
    """Returns the general name with the numbers that `name` has in those places."""
    own = dict(enumerate(name.split(".")))
    words = enumerate(general.split("."))
    return ".".join(own.get(place, word) if word == INDEX else word for place, word in words)
