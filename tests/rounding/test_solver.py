"""The solver, against the textbook's algorithms in float64."""

import math

import pytest
import torch

from weighbridge.rounding.kl_search import Trial, best_trial, next_count
from weighbridge.rounding.schedule import TRIALS
from weighbridge.rounding.solver import factorize, round_alone, round_together
from weighbridge.writing.grids import Grid, factors_between
from weighbridge_kernels.rounding import Numbers

INT4, SCALES = Numbers(4, 1, -8, 7), Numbers(7, 2.0**-126, 0, 2.0**100)
ROWS, COLS = 48, 192


@pytest.fixture
def layer():
    """Returns a weight and inputs whose columns differ in size and go together."""
    torch.manual_seed(0)
    inputs = torch.randn(2000, COLS) + torch.randn(2000, 8) @ torch.randn(8, COLS) / 2
    return torch.randn(ROWS, COLS), inputs * (torch.randn(COLS) / 2).exp()


def textbook_gptq(weight, moments, scales):
    order = moments.diagonal().argsort(descending=True)
    inverse = torch.linalg.cholesky(moments[order][:, order].double().inverse(), upper=True)
    left, codes = weight[:, order].double(), torch.zeros_like(weight)
    for place, col in enumerate(order):
        codes[:, col] = (left[:, place] / scales).round().clamp(-8, 7)
        error = (left[:, place] - codes[:, col] * scales) / inverse[place, place]
        left -= error[:, None] * inverse[place]
    return codes


def test_the_codes_are_those_of_gptq(layer):
    weight, inputs = layer
    moments, grid = inputs.T @ inputs, Grid(INT4, SCALES, (1, COLS), (1,))
    made = round_together(weight, grid, factorize(moments.clone(), grid), None)
    expected = textbook_gptq(weight, moments, torch.from_numpy(made.scales[:, 0]).double())
    # One near tie changes the rest of its row.
    assert (torch.from_numpy(made.codes) == expected).all(dim=1).float().mean() > 0.9
    assert made.noise == pytest.approx(
        float((inputs @ (weight - made.values).T).square().sum()), rel=1e-2
    )


@pytest.mark.parametrize("block", [(1, 32), (1, COLS), (32, 128)])
def test_each_rounding_beats_the_one_before(layer, block):
    weight, inputs = layer
    moments, grid = inputs.T @ inputs, Grid(INT4, SCALES, block, factors_between(0.4, 1.2, 32))
    solutions = (
        round_alone(weight, grid, None),
        round_alone(weight, grid, moments.diagonal().clone()),
        round_together(weight, grid, factorize(moments, grid), None),
    )
    plain, weighted, compensated = (
        (inputs @ (weight - each.values).T).norm() for each in solutions
    )
    assert 1.3 * compensated < weighted < plain


@pytest.mark.parametrize("block", [(1, 32), (1, COLS)])
def test_a_correction_aims_at_the_least_squares_weight(layer, block):
    weight, inputs = layer
    aim = weight + torch.randn_like(weight) / 5
    moments, grid = inputs.T @ inputs, Grid(Numbers(8, 1, -128, 127), SCALES, block, (1.02,))
    made = round_together(weight, grid, factorize(moments.clone(), grid), (aim - weight) @ moments)
    assert (inputs @ (made.values - aim).T).norm() < (inputs @ (weight - aim).T).norm() / 20


@pytest.mark.parametrize("bias", [0.2, 1, 4])
@pytest.mark.parametrize("limit", [0.001, 0.03, 0.08, 0.2, 5])
def test_the_search_ends_near_its_limit_whatever_the_estimates(bias, limit):
    estimates = [0.004 + 0.2 * math.exp(-count / 25) for count in range(101)]
    true = [0.02 + bias * each**1.1 for each in estimates]
    trials = []
    while (count := next_count(estimates, trials, limit)) is not None:
        trials.append(Trial(count, true[count]))
    assert len(trials) <= TRIALS
    best, fitting = best_trial(trials, limit), [n for n, kl in enumerate(true) if kl <= limit]
    if fitting:
        assert fitting[0] <= best.high_groups <= fitting[0] + 12
    else:
        assert (best, max(trials).high_groups) == (None, 100)
