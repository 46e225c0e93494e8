"""The inner loops of calibrated rounding, against numpy and the number types of ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

from weighbridge_kernels import products, rounding
from weighbridge_kernels.dtypes import F32
from weighbridge_kernels.rounding import Numbers

INT4, BFLOAT16 = Numbers(4, 1, -8, 7), Numbers(7, 2.0**-126, -(2.0**100), 2.0**100)
FORMATS = [
    (INT4, lambda values: np.rint(values.clip(-8, 7))),
    (Numbers(8, 1, -128, 127), lambda values: np.rint(values.clip(-128, 127))),
    (Numbers(1, 0.5, -6, 6), lambda values: values.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)),
    (Numbers(3, 2.0**-9, -448, 448), lambda v: v.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)),
    (BFLOAT16, lambda values: values.astype(ml_dtypes.bfloat16)),
]


def round_columns(values, feedback, scales, zeros=None, codes=INT4, threads=1):
    groups = np.arange(len(values)) // (len(values) // len(scales))
    return rounding.round_columns(values, feedback, groups, scales, zeros, codes, threads)


def follow(values, feedback, scale, keeps_nearest=False):
    """Rounds one column after another, and returns the steps and each column's miss."""
    steps, misses = np.zeros(values.shape), np.zeros(values.shape)
    for col in range(len(values)):
        aim = values[col] + feedback[col, :col] @ (values[:col] - scale * steps[:col])
        steps[col] = np.rint(((values[col] if keeps_nearest else aim) / scale).clip(-8, 7))
        misses[col] = aim - scale * steps[col]
    return steps, misses


@pytest.mark.parametrize(("codes", "nearest"), FORMATS)
def test_codes_are_the_nearest_of_their_type(instruction_set, codes, nearest):
    chance = np.random.default_rng(0)
    values = (chance.normal(size=(40, 77)) * 2.0 ** chance.integers(-12, 10, (40, 77))).astype(F32)
    values[0] = np.arange(77) / 4 - 9  # These hold ties.
    steps = round_columns(values, None, np.ones((1, 77), F32), codes=codes)
    np.testing.assert_array_equal(steps, nearest(values).astype(F32))


@pytest.mark.parametrize(("cols", "rows"), [(1, 1), (16, 5), (64, 131), (128, 17)])
def test_errors_are_fed_forward(instruction_set, cols, rows):
    chance = np.random.default_rng(cols)
    values, scales = chance.normal(size=(cols, rows)).astype(F32), np.full((1, rows), -0.4, F32)
    feedback = chance.normal(0, 0.1, (cols, cols)).astype(F32)
    steps = round_columns(values, feedback, scales, threads=3)
    assert (steps == follow(values, feedback, scales[0])[0]).all(axis=0).mean() > 0.98
    np.testing.assert_array_equal(steps, round_columns(values, feedback, scales))


@pytest.mark.parametrize("keeps_nearest", [False, True])
@pytest.mark.parametrize("has_feedback", [False, True])
def test_the_search_finds_the_best_signed_scale(instruction_set, has_feedback, keeps_nearest):
    chance = np.random.default_rng(1)
    values, importance = chance.normal(size=(64, 70)).astype(F32), chance.random(64, F32)
    feedback = chance.normal(0, 0.2 * has_feedback, (64, 32)).astype(F32)
    factors = np.array([*np.linspace(0.6, 1.2, 9), -1, -1.1], F32)
    given = feedback if has_feedback else None
    scales, _ = rounding.search_scales(
        values, 32, importance, given, keeps_nearest, factors, INT4, BFLOAT16, False, 2
    )
    for group, span in enumerate((slice(0, 32), slice(32, 64))):
        own = values[span]
        extremes = np.take_along_axis(own, np.abs(own).argmax(axis=0)[None], 0)[0]
        tried = [(extremes / -8 * f).astype(ml_dtypes.bfloat16).astype(F32) for f in factors]
        misses = (
            follow(own, feedback[span], each, keeps_nearest)[1] for each in [scales[group], *tried]
        )
        chosen, *losses = (importance[span] @ each**2 for each in misses)
        assert (scales[group] == tried).any(axis=0).all()
        np.testing.assert_allclose(chosen, np.min(losses, axis=0), rtol=1e-4)


def test_a_zero_point_lets_the_codes_span_a_lopsided_group(instruction_set):
    values = np.linspace(-1, 6.5, 16, dtype=F32)[:, None].repeat(3, axis=1)
    ones = np.ones(16, F32)
    scales, zeros = rounding.search_scales(
        values, 16, ones, None, False, ones[:1], INT4, BFLOAT16._replace(lowest=0), True
    )
    assert (scales.tolist(), zeros.tolist()) == ([[0.5] * 3], [[-6] * 3])
    np.testing.assert_array_equal(round_columns(values, None, scales, zeros) * scales, values)


def test_only_a_group_that_is_not_finite_gets_no_scale(instruction_set):
    values, ones = np.zeros((16, 4), F32), np.ones(16, F32)
    values[3, :3] = np.nan, np.inf, 1e-30
    scales, _ = rounding.search_scales(
        values, 16, ones, None, False, ones[:1], INT4, BFLOAT16, False
    )
    assert np.isnan(scales[0]).tolist() == [True, True, False, False]
    assert scales[0, 2:].all()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"groups": np.full(8, 2)}, "groups"),
        ({"groups": np.full(8, -1)}, "groups"),
        ({"groups": np.zeros(7, np.int64)}, "groups"),
        ({"feedback": np.zeros((8, 7), F32)}, "feedback"),
        ({"scales": np.ones((2, 4), F32)}, "scales"),
        ({"codes": Numbers(30, 1, 0, 1)}, "numbers"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(change, named):
    arguments = {
        "values": np.ones((8, 5), F32),
        "feedback": None,
        "groups": np.zeros(8, np.int64),
        "scales": np.ones((2, 5), F32),
        "zeros": None,
        "codes": INT4,
    }
    with pytest.raises(ValueError, match=named):
        rounding.round_columns(**arguments | change)


@pytest.mark.parametrize(
    ("tokens", "rows", "cols"), [(0, 3, 3), (1, 1, 1), (257, 97, 65), (40, 1600, 800)]
)
def test_outer_products_are_added_alike_on_any_threads(instruction_set, tokens, rows, cols):
    chance = np.random.default_rng(tokens)
    left, right, start = (
        chance.normal(size=s).astype(F32) for s in ((tokens, rows), (tokens, cols), (rows, cols))
    )
    one, many, half = start.copy(), start.copy(), np.zeros((rows, rows), F32)
    products.add_outer_products(left, right, one)
    products.add_outer_products(left, right, many, threads=3)
    products.add_outer_products(left, left, half, lower_half=True)
    np.testing.assert_array_equal(one, many)
    np.testing.assert_allclose(one, start + left.T.astype(float) @ right, atol=2e-4)
    np.testing.assert_allclose(np.tril(half), np.tril(left.T.astype(float) @ left), atol=5e-4)


def _nearest_bfloat16(values):
    """A tie goes away from zero."""
    return ((values.view(np.uint32) + 0x8000) & 0xFFFF0000).view(F32).astype(float)


def _assert_is_rough_or_exact(found, left, right):
    exact, rough = left.astype(float) @ right, _nearest_bfloat16(left) @ _nearest_bfloat16(right)
    assert min(np.abs(found - each).max() for each in (exact, rough)) < 5e-4


@pytest.mark.parametrize(
    ("rows", "depth", "cols"), [(48, 1, 1), (49, 33, 65), (265, 769, 70), (600, 1571, 130)]
)
def test_rough_products_round_their_operands_and_nothing_else(instruction_set, rows, depth, cols):
    chance = np.random.default_rng(depth)
    left, right = (chance.normal(size=s).astype(F32) for s in ((rows, depth), (depth, cols)))
    packed = products.Packed.empty(cols, depth, F32)
    packed.fill(0, right.T.copy())
    one, many, sums = (np.zeros((rows, cols), F32) for _ in range(3))
    products.multiply(left, packed, one, may_be_rough=True)
    products.multiply(left, packed, many, threads=3, may_be_rough=True)
    products.add_outer_products(left.T.copy(), right, sums, threads=3, may_be_rough=True)
    np.testing.assert_array_equal(one, many)
    _assert_is_rough_or_exact(one, left, right)
    _assert_is_rough_or_exact(sums, left, right)
