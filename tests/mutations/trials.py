"""Holds Weighbridge's verdict on a mutated checkpoint to what the stock libraries do with it."""

import random
import shutil
from dataclasses import dataclass

import weighbridge
from tests.mutations.families import write_family
from tests.mutations.mutating import mutate
from tests.mutations.oracle import behaviour

QUICK = {"tokens": 64, "prompts": []}


@dataclass(frozen=True)
class Outcome:
    mutation: str
    has_effect: bool
    verdict: str
    reason: str

    @property
    def is_miss(self):
        return self.has_effect and self.verdict == "pass"

    @property
    def is_false_alarm(self):
        return not self.has_effect and self.verdict == "fail"


def verdict_on(candidate, reference, level):
    """Returns the verdict and its first reason. Random weights always draw `near_chance`."""
    try:
        report = weighbridge.validate(candidate, reference, validation=QUICK | {"level": level})
    except weighbridge.WeighbridgeError as error:
        assert error.code != "run_failed", error
        return "fail", f"{error.code}: {error}"
    for each in report.findings:
        if each.severity != "info" and each.code != "near_chance":
            return each.severity, f"{each.code}: {each.message}"
    return "pass", ""


class Subject:
    """A family's healthy checkpoint, and what the stock libraries do with it."""

    def __init__(self, folder, family):
        self.family, self.original = family, write_family(folder / "original", family)
        self._copy = folder / "copy"
        self._healthy = behaviour(self.original, family, self.original)
        assert self._healthy is not None, f"the oracle cannot run the healthy {family}"

    def try_mutation(self, seed, levels=("auto",)):
        shutil.rmtree(self._copy, ignore_errors=True)
        shutil.copytree(self.original, self._copy)
        mutation = (
            f"{self.family} {seed}, {mutate(self._copy, random.Random(f'{self.family} {seed}'))}"
        )
        has_effect = behaviour(self._copy, self.family, self.original) != self._healthy
        return [
            Outcome(mutation, has_effect, *verdict_on(self._copy, self.original, level))
            for level in levels
        ]
