"""Reads the table of runtimes, and says what each runtime does with a form."""

import json
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, Literal, NamedTuple

from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.runtimes import Runtime, RuntimeStatus
from weighbridge.families.catalog import architecture_of, family_name, family_of, is_diffusers
from weighbridge.families.class_facts import facts_of
from weighbridge.runtimes.forms import Form, Traits
from weighbridge.runtimes.snippets import snippet_for


@dataclass(frozen=True)
class Rule:
    """A rule is an entry of `table.toml`. It applies where all of its conditions hold."""

    runtimes: str
    message: str
    """This follows the runtime's name. `{tensor}` is one that has a trait in `when`."""
    status: RuntimeStatus = "loads"
    when: str = ""
    """The form has each of these traits. `a|b` is either of two, and `!a` is the lack of one."""
    families: str = ""
    """The model or its language model is of one of these families or, after `!`, of none."""
    finding: FindingCode | None = None
    argument: str | None = None
    """The snippet needs this argument."""
    on_one_rank: bool = False
    """The runtime loads it rightly only without tensor parallelism."""
    rounds: Literal["inputs", "experts' inputs"] | None = None
    """On some GPUs the runtime rounds these to the weights' format, though no config asks it to."""

    def applies_to(self, form: Form) -> bool:
        is_listed = not form.families.isdisjoint(self.families.removeprefix("!").split())
        conditions, parts = self.when.split(), form.parts or [form.traits]
        holds = any(all(_holds(each, traits) for each in conditions) for traits in parts)
        return holds and (not self.families or is_listed != self.families.startswith("!"))

    def tensor_in(self, form: Form) -> str | None:
        traits = self.when.replace("|", " ").split()
        return next(filter(None, map(form.traits.get, reversed(traits))), None)


def _holds(condition: str, traits: Traits) -> bool:
    has_one = any(trait in traits for trait in condition.removeprefix("!").split("|"))
    return has_one != condition.startswith("!")


class Table(NamedTuple):
    runtimes: Mapping[str, Mapping[str, Any]]
    rules: Sequence[Rule]
    tested: Mapping[str, Any]


@cache
def table() -> Table:
    """Every unit imports this module, but only those that plan need the files."""
    written = tomllib.loads((files(__package__) / "table.toml").read_text())
    tested = json.loads((files(__package__) / "tested.json").read_text())
    return Table(written["runtimes"], [Rule(**entry) for entry in written["rules"]], tested)


@dataclass(frozen=True)
class Assessment:
    name: str
    form: Form
    status: RuntimeStatus
    rules: Sequence[Rule]
    """This is the one rule that decides against loading, or else all that apply."""

    @property
    def title(self) -> str:
        return str(table().runtimes[self.name]["title"])

    @property
    def is_tested(self) -> bool:
        if self.status == "unknown" or not self.form.is_ours:
            return False
        groups = table().tested.get(self.name, {}).get("built", ())
        own = (group for group in groups if self.form.model_key in group["models"].split())
        tried = (table().tested["forms"][int(n)] for group in own for n in group["forms"].split())
        return self.form.traits_key in tried

    def sentence(self, rule: Rule) -> str:
        tensor, model = rule.tensor_in(self.form), self.form.model
        name = architecture_of(model) or family_name(model)
        return f"{self.title} {rule.message.format(tensor=tensor, model=name)}."

    @property
    def message(self) -> str:
        return " ".join(map(self.sentence, self.rules)) or f"{self.title} loads it."

    def to_runtime(self, folder: str | None) -> Runtime:
        """`folder` has the files on this machine, if one does."""
        arguments = [rule.argument for rule in self.rules if rule.argument]
        loads = self.status == "loads"
        return Runtime(
            name=self.name,
            version=table().runtimes[self.name]["version"],
            status=self.status,
            basis="tested" if self.is_tested else "read",
            message=self.message,
            snippet=snippet_for(self.name, self.form, folder, arguments) if loads else None,
        )


def rules_for(name: str, form: Form) -> list[Rule]:
    needed = table().runtimes[name].get("needs", {}).get(family_name(form.model), "").split()
    lacks = (path for path in needed if _setting(form, path) is None)
    for_settings = [Rule(name, f"needs `{path}` in config.json", "refuses") for path in lacks]
    return [
        *for_settings,
        *(r for r in table().rules if name in r.runtimes.split() and r.applies_to(form)),
    ]


def _setting(form: Form, path: str) -> object:
    part, _, key = path.rpartition(".")
    holder = form.model.setting(part) if part else form.model.config
    return holder.get(key) if isinstance(holder, dict) else None


def assess(name: str, form: Form) -> Assessment:
    rules = rules_for(name, form)
    against = next((rule for rule in rules if rule.status != "loads"), None)
    # A runtime may run a class that it lacks through transformers, so only a refusal stands.
    if not _has_class(name, form) and not (against and against.status == "refuses"):
        against = Rule(name, "has no class for {model} that we know of", "unknown")
    return Assessment(
        name, form, against.status if against else "loads", [against] if against else rules
    )


def assess_all(form: Form) -> list[Assessment]:
    names = (name for name in table().runtimes if name != "diffusers" or is_diffusers(form.model))
    return [assess(name, form) for name in names]


def _has_class(name: str, form: Form) -> bool:
    if name in ("transformers", "diffusers"):
        return bool(facts_of(form.model) or family_of(form.model).kind == "causal")
    listed = (
        f"{table().runtimes[name]['classes']} {table().tested.get(name, {}).get('classes', '')}"
    )
    return architecture_of(form.model) in listed.split()
