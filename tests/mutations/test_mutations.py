"""A few mutations of each family. `benchmarks/mutations.py` makes thousands."""

import pytest

from tests.mutations.families import FAMILIES
from tests.mutations.trials import Subject, verdict_on

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("family", FAMILIES)
def test_what_changes_the_model_is_flagged_and_nothing_else_is_rejected(tmp_path, family):
    subject = Subject(tmp_path, family)
    assert verdict_on(subject.original, subject.original, "generation") == ("pass", "")
    outcomes = [outcome for seed in range(3) for outcome in subject.try_mutation(seed)]
    assert [each for each in outcomes if each.is_miss or each.is_false_alarm] == []


@pytest.mark.parametrize(
    ("family", "seed"),
    [
        ("bert", 32),
        ("modernbert", 18),
        ("SD3Transformer2DModel", 13),
        ("SD3Transformer2DModel", 27),
    ],
)
def test_a_harmless_change_that_looks_grave_is_not_rejected(tmp_path, family, seed):
    [outcome] = Subject(tmp_path, family).try_mutation(seed)
    assert not outcome.has_effect and outcome.verdict != "fail"


@pytest.mark.parametrize(
    ("family", "seed"),
    [
        ("bert", 137),
        ("gpt2", 157),
        ("bart", 127),
        ("whisper", 218),
        ("roberta", 316),
        ("bert", 360),
    ],
)
def test_a_grave_change_that_looks_harmless_is_flagged_without_a_run(tmp_path, family, seed):
    [outcome] = Subject(tmp_path, family).try_mutation(seed, ["weights"])
    assert outcome.has_effect and outcome.verdict != "pass"
