"""One wrong scale is found, and what other tools do to a group on purpose is not taken for one."""

import numpy as np
import pytest

from weighbridge.quality.group_scales import find_wrong_scale

ROWS, COLUMNS, SIZE = 128, 512, 64
GROUPS = np.arange(COLUMNS) // SIZE


def rounded(weight, kept_range=1.0):
    groups = weight.reshape(ROWS, -1, SIZE)
    scales = np.abs(groups).max(axis=2, keepdims=True) * kept_range / 7.5
    return (np.rint(groups / scales).clip(-8, 7) * scales).reshape(weight.shape)


def smoothed(weight, random):
    rows, columns = (np.exp(random.normal(0, 0.3, count)) for count in weight.shape)
    return rounded(weight * rows[:, None] * columns)


METHODS = {
    "rounded": lambda weight, random: rounded(weight),
    "compensated": lambda weight, random: rounded(weight + random.normal(0, 0.1, weight.shape)),
    "clipped": lambda weight, random: rounded(weight, kept_range=0.7),
    "smoothed": smoothed,
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("method", METHODS)
def test_only_a_wrong_scale_is_found(method, seed):
    random = np.random.default_rng(seed)
    weight, order = random.standard_t(8, (ROWS, COLUMNS)), random.permutation(COLUMNS)
    weight[3, 5] = 20
    stored = METHODS[method](weight, random)
    assert find_wrong_scale(weight[:, order], stored[:, order], GROUPS[order]) is None
    stored[77, GROUPS == 5] *= 1.3 if seed % 2 else 0.7
    wrong = find_wrong_scale(weight[:, order], stored[:, order], GROUPS[order])
    assert (wrong.row, wrong.group) == (77, 5)


@pytest.mark.parametrize("every", [SIZE, 2 * SIZE, COLUMNS])
@pytest.mark.parametrize("factor", [3, 6, 10, 20, 40, 200])
@pytest.mark.parametrize("method", ["rounded", "smoothed"])
def test_columns_of_outliers_raise_no_alarm(method, factor, every):
    random = np.random.default_rng(factor)
    weight = random.normal(size=(ROWS, COLUMNS))
    weight[:, 3::every] *= factor
    assert find_wrong_scale(weight, METHODS[method](weight, random), GROUPS) is None
