"""Says what each model class needs of a checkpoint, in data that can be read without torch.

`scripts/class_facts` learns the facts by building every class of transformers and diffusers
under many configs, and stores them in `class_facts.zip`.
"""

import json
import operator
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from importlib.resources import files
from typing import Any, Literal

from weighbridge.checkpoint import Checkpoint, Config
from weighbridge.families.catalog import family_name

INDEX = "#"
"""In a fact's name, this stands for each number of a list of layers or experts."""

LABELS = "num_labels"
"""transformers counts `id2label` for this setting, and takes 2 if both are left out."""

UNKNOWN = object()
_NUMBER = re.compile(r"(?<![^.])[0-9]+(?![^.])")
OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "max": max,
    "min": min,
}

Formula = int | str | list[Any]
"""A formula is a number, the path of a setting, or an operator followed by two formulas."""


@dataclass(frozen=True)
class Fact:
    kind: Literal["needed", "unused", "size", "count"]
    """A tensor must be stored, or is not loaded; an axis has a size; or a list has a length."""

    name: str
    formula: Formula = 0
    axis: int = 0
    guards: Sequence[str] = ()
    """The fact is known to hold only while these settings have their studied values.

    A flag that follows `!` must have its other value.
    """

    beside: str = ""
    """A tensor that only some layers have is needed in those that have this one."""


@dataclass(frozen=True)
class ClassFacts:
    name: str
    library_version: str
    main_input: str = ""
    body: str = ""
    """This is the prefix of the part that classes with other heads share."""

    shares_body: bool = False
    """Those other classes hold all of the body, under the same names."""

    renamings: Sequence[Sequence[str]] = ()
    """The loader applies these patterns and replacements to a stored name, one after another."""

    joinings: Sequence[Sequence[Any]] = ()
    """Each has a pattern for parts that the loader joins or splits, and what a match becomes."""

    ignored: Sequence[str] = ()
    """The loader silently drops the stored tensors that match these patterns."""

    float32: Sequence[str] = ()
    """The class holds the tensors that match these in float32, whatever the model's dtype."""

    tied: Mapping[str, str] = field(default_factory=dict)
    """`tie_word_embeddings` ties each of these heads to its embedding."""

    names: Collection[str] = ()
    """The class has these tensors under some studied config, with INDEX for each number."""

    not_linear: Collection[str] = ()
    """These matrices belong to other modules than linear layers, such as embeddings."""

    stacks: Mapping[str, bool] | None = None
    """Its experts have these values of `is_transposed` and `is_concatenated`."""

    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    derived: Mapping[str, Formula] = field(default_factory=dict)
    studied: Mapping[str, Any] = field(default_factory=dict)
    facts: Sequence[Fact] = ()
    relatives: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Each other class of the family differs by what it `lacks` and `adds`, and by its `facts`."""

    def of_relative(self, name: str) -> "ClassFacts":
        lacked, added, own = (self.relatives[name][key] for key in ("lacks", "adds", "facts"))
        facts = [fact for fact in self.facts if part_of(fact.name) not in lacked]
        return replace(
            self,
            name=name,
            names={*(each for each in self.names if part_of(each) not in lacked), *added},
            facts=[*facts, *(Fact(*fact) for fact in own)],
        )

    def renamed(self, name: str) -> str:
        for pattern, replacement in self.renamings:
            if _may_match(pattern)(name):
                name = re.sub(pattern, replacement, name, count=1)
        return name

    def joined(self, name: str) -> list[str]:
        """Returns the tensors that the loader makes from this renamed one, if it changes it."""
        for pattern, replacements in self.joinings:
            if _may_match(pattern)(name) and re.search(pattern, name):
                return [re.sub(pattern, each, name, count=1) for each in replacements]
        return []

    def loaded_name(self, name: str) -> str:
        """Returns a stored tensor's name in the class, which adds or drops its body's prefix."""
        renamed = self.renamed(name)
        options = (renamed, name, f"{self.body}.{renamed}", renamed.removeprefix(f"{self.body}."))
        return next((each for each in options if unnumbered(each) in self.names), renamed)

    def knows(self, name: str) -> bool:
        return unnumbered(self.loaded_name(name)) in self.names

    def may_be_linear(self, name: str) -> bool:
        return unnumbered(self.loaded_name(name)) not in self.not_linear

    def ignores(self, name: str) -> bool:
        loaded = self.loaded_name(name)
        return any(re.search(pattern, loaded) for pattern in self.ignored)

    def lacks_part_of(self, name: str) -> bool:
        """Returns whether the class lacks the whole part, such as a head, that has the tensor."""
        top = self.loaded_name(name).partition(".")[0]
        return not any(top in known.split(".")[:2] for known in self.names)


def part_of(name: str) -> str:
    """Returns the part of a model that holds the tensor, such as `bert.pooler`."""
    return ".".join(unnumbered(name).split(".")[:2])


@lru_cache(maxsize=1024)
def _may_match(pattern: str) -> Callable[[str], object]:
    """Returns a search that leaves out a lazy `.*?` at the start, and is several times faster."""
    return re.compile(re.sub(r"^\^\(\.\*\?\)", "()", pattern)).search


def unnumbered(name: str) -> str:
    return _NUMBER.sub(INDEX, name)


def facts_of(checkpoint: Checkpoint) -> ClassFacts | None:
    return facts_of_family(family_name(checkpoint))


@lru_cache(maxsize=16)
def facts_of_family(family: str) -> ClassFacts | None:
    with (
        (files(__package__) / "class_facts.zip").open("rb") as file,
        zipfile.ZipFile(file) as table,
    ):
        if family not in table.namelist():
            return None
        fields = json.loads(table.read(family))
    facts = [Fact(*fact) for fact in fields["facts"]]
    return ClassFacts(**fields | {"facts": facts, "names": frozenset(fields["names"])})


def module_names(checkpoint: Checkpoint) -> Callable[[str], tuple[str, ...]]:
    """Returns a function from a module's stored name to that name and the one it is loaded as."""
    if (facts := facts_of(checkpoint)) is None:
        return lambda module: (module,)
    return lambda module: (module, facts.loaded_name(f"{module}.weight").rpartition(".")[0])


class Settings:
    """Gives a config's values by their paths, such as `text_config.hidden_size`."""

    def __init__(self, facts: ClassFacts, config: Config) -> None:
        self._facts, self._config = facts, config

    def written(self, path: str) -> Any:
        """Returns the value in config.json, or UNKNOWN if it is left out."""
        *parents, key = path.split(".")
        part = self._part(parents)
        # Older multimodal configs hold the language model's settings at the top.
        part = self._config if part is None and parents == ["text_config"] else part or {}
        names = (*self._facts.aliases.get(path, ()), key)
        return next((part[name] for name in names if name in part), UNKNOWN)

    def value(self, path: str) -> Any:
        """Returns the value that takes effect, or UNKNOWN if the facts do not tell."""
        if path == LABELS and isinstance(labels := self.written("id2label"), dict):
            return len(labels) if self.written(LABELS) in (UNKNOWN, len(labels)) else UNKNOWN
        value = self.written(path)
        if path == LABELS and value is UNKNOWN:
            return 2
        if value in (None, UNKNOWN) and path in self._facts.derived:
            return self.evaluate(self._facts.derived[path])
        if value is UNKNOWN and self._part(path.split(".")[:-1]) is not None:
            return self._facts.defaults.get(path, UNKNOWN)
        return value

    def is_assumed(self, path: str) -> bool:
        """Returns whether a setting is left out, so that a fixed default stands in for it."""
        return self.written(path) is UNKNOWN and path not in (*self._facts.derived, LABELS)

    def _part(self, parents: Sequence[str]) -> Config | None:
        part: Any = self._config
        for parent in parents:
            part = part.get(parent) if isinstance(part, dict) else None
        return part if isinstance(part, dict) else None

    def evaluate(self, formula: Formula) -> Any:
        """Returns an integer, or UNKNOWN."""
        if isinstance(formula, int):
            return formula
        if isinstance(formula, str):
            value = self.value(formula)
            return value if type(value) is int else UNKNOWN
        left, right = self.evaluate(formula[1]), self.evaluate(formula[2])
        if UNKNOWN in (left, right) or (formula[0], right) == ("//", 0):
            return UNKNOWN
        return OPERATORS[formula[0]](left, right)

    def may_tie(self) -> bool:
        """Returns False only if every part of the config says that the head is not tied."""
        paths = (path for path in self._facts.defaults if path.endswith("tie_word_embeddings"))
        return any(map(self.value, paths))

    def applies(self, fact: Fact) -> bool:
        return all(map(self._is_as_studied, fact.guards))

    def has_studied_kinds(self) -> bool:
        """Returns whether each setting that picks a kind of part, as a name does, is as studied."""
        guards = {guard for fact in self._facts.facts for guard in fact.guards}
        return all(
            self._is_as_studied(guard)
            for guard in guards
            if isinstance(self.value(path_of(guard)), str | dict) or guard.endswith("[]")
        )

    def _is_as_studied(self, guard: str) -> bool:
        """A guard that ends in `[]` is on the kinds of layer in a list, and not on their order."""
        path = path_of(guard)
        value, studied = self.value(path), self._facts.studied[path]
        if guard.startswith("!"):
            return value is (not studied)
        if path == guard:
            return bool(value == studied)
        if value in (None, UNKNOWN):
            return True
        return isinstance(value, list) and all(kind in studied for kind in value)


def path_of(guard: str) -> str:
    return guard.removeprefix("!").removesuffix("[]")


def paths_in(formula: Formula) -> Iterator[str]:
    if isinstance(formula, str):
        yield formula
    elif isinstance(formula, list):
        for operand in formula[1:]:
            yield from paths_in(operand)
