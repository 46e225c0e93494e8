import numpy as np
import pytest

import weighbridge
from tests.models import write_llama
from weighbridge.quality.standard_errors import standard_error


@pytest.mark.parametrize("spread_of_windows", [0, 1])
def test_the_error_is_the_spread_of_the_mean_over_texts(spread_of_windows):
    random, windows = np.random.default_rng(0), [100] * 15 + [40]
    texts = [
        np.repeat(random.normal(0, spread_of_windows, 16), windows) + random.normal(size=1540)
        for _ in range(1000)
    ]
    errors = [standard_error(values, windows) for values in texts]
    assert np.mean(errors) == pytest.approx(np.std([values.mean() for values in texts]), rel=0.12)


def test_windows_that_agree_by_chance_do_not_hide_the_tokens_spread():
    values = np.tile([-1.0, 1.0], 50)
    assert standard_error(values, [50, 50]) == pytest.approx(values.std(ddof=1) / 10)


@pytest.mark.parametrize("windows", [[100], [99, 1], [33, 33, 33, 1]])
def test_fewer_than_four_whole_windows_are_cut_into_quarters(windows):
    values = np.repeat([0.0, 1, 2, 3], 25)
    assert standard_error(values, windows) == pytest.approx(np.std([0, 1, 2, 3], ddof=1) / 2)


def test_a_figure_within_its_error_of_a_gate_says_so(tmp_path):
    source = write_llama(tmp_path / "source", tokenizer=True)
    validation = {"tokens": 600, "prompts": []}
    first = weighbridge.convert(source, "fp8", tmp_path / "out", validation=validation).report
    for errors_away, verdicts in [(0.5, ["info"]), (-0.5, ["fail", "info"]), (1.5, [])]:
        limit = first.generation.kl_mean + errors_away * first.generation.kl_standard_error
        gates = {"gates": {"max_kl_mean": limit}}
        report = weighbridge.validate(tmp_path / "out", source, validation=validation | gates)
        found = [each for each in report.findings if "max_kl_mean" in each.message]
        assert [each.severity for each in found] == verdicts
        assert all("validation.tokens" in f.message for f in found if f.code == "near_gate")
