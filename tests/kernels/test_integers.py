"""The integer kernels must equal their references, and keep what their formats promise."""

import itertools

import numpy as np
import pytest

from tests.kernels.arrays import (
    assert_same_bits,
    assert_same_sums,
    ragged_cases,
    unaligned_and_read_only,
)
from tests.kernels.integer_cases import (
    hard_groups,
    near_ties_of_the_search,
    ordinary_groups,
    stored_matrices,
    ties,
)
from weighbridge_kernels import _native, integers
from weighbridge_kernels.dtypes import BF16, E4M3, F16, F32, FLOATS, I8, U8
from weighbridge_kernels.reference import integers as reference

pytestmark = pytest.mark.usefixtures("instruction_set")

RULES = list(itertools.product((True, False), (False, True)))
"""Each rule is (symmetric, search)."""


def check_quantizer(name, values, *options):
    found = getattr(integers, name)(unaligned_and_read_only(values), *options)
    for ours, expected in zip(found, getattr(reference, name)(values, *options), strict=True):
        if expected is None:
            assert ours is None
        else:
            assert_same_bits(ours, expected)


def through_int4(values, group_size, symmetric, search, scale_dtype):
    codes, scales, zeros = integers.quantize_int4(
        values, group_size, symmetric, search, scale_dtype
    )
    scales = scales.astype(F32)
    return integers.dequantize(codes, scales, zeros, 4, group_size, values.shape[1]), scales


@pytest.mark.parametrize(("symmetric", "search"), RULES)
def test_int4_equals_its_reference(symmetric, search):
    hard = [(hard_groups(dtype), 32, scales) for dtype in FLOATS for scales in FLOATS]
    empty = [(np.zeros(shape, BF16), 64, BF16) for shape in [(0, 64), (3, 0)]]
    for values, group_size, dtype in [*ordinary_groups(), *hard, *empty, (ties(7.5), 32, F32)]:
        check_quantizer("quantize_int4", values, group_size, symmetric, search, dtype)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group_size", integers.INT4_GROUP_SIZES)
def test_the_search_adds_in_the_order_of_its_reference(group_size, symmetric):
    values = near_ties_of_the_search(group_size, symmetric)
    check_quantizer("quantize_int4", values, group_size, symmetric, True, F32)


@pytest.mark.parametrize("scale_dtype", FLOATS, ids=str)
def test_int8_equals_its_reference(scale_dtype):
    ragged = [values for values, _ in ragged_cases()]
    empty = [np.zeros(shape, BF16) for shape in [(0, 5), (3, 0)]]
    for values in [*ragged, *map(hard_groups, FLOATS), *empty, ties(127.5)]:
        for signed in (False, True):
            check_quantizer("quantize_int8", values, scale_dtype, signed)


def test_decoding_equals_its_reference():
    for index, (*stored, columns) in enumerate(stored_matrices()):
        moved = [unaligned_and_read_only(a) if isinstance(a, np.ndarray) else a for a in stored]
        for dtype in FLOATS:
            expected = reference.dequantize(*stored, columns, dtype)
            assert_same_bits(integers.dequantize(*moved, columns, dtype), expected)
        values = np.random.default_rng(index).normal(size=expected.shape).astype(FLOATS[index % 3])
        assert_same_sums(integers.row_errors(values, *moved), reference.row_errors(values, *stored))
        assert not integers.row_errors(expected, *moved)[:, 1].any()


@pytest.mark.parametrize(
    ("codes", "zeros", "bits", "steps"),
    [
        (np.uint8([[0x10, 0xF8, 0x07]]), None, 4, [-8, -7, 0, 7, -1]),
        (np.uint8([[0x10, 0xF8]]), np.uint8([[3]]), 4, [-3, -2, 5, 12]),
        (np.uint8([[0x10, 0xF8]]).view(I8), None, 4, [0, 1, -8, -1]),
        (np.uint8([[0, 127, 128, 255]]), None, 8, [-128, -1, 0, 127]),
        (np.int8([[-128, -1, 0, 127]]), None, 8, [-128, -1, 0, 127]),
    ],
)
def test_what_codes_stand_for(codes, zeros, bits, steps):
    values = integers.dequantize(codes, np.float32([[-0.5]]), zeros, bits, 8, len(steps))
    np.testing.assert_array_equal(values, np.float32([steps]) * -0.5)


@pytest.mark.parametrize(("dtype", "scale_dtype"), list(itertools.product(FLOATS, FLOATS)), ids=str)
@np.errstate(invalid="ignore")
def test_scales_are_positive_and_finite_unless_a_value_is_not(dtype, scale_dtype):
    values = hard_groups(dtype)
    finite = np.isfinite(values).all(axis=1)
    made = [integers.quantize_int4(values, 32, *rule, scale_dtype) for rule in RULES]
    for _, scales, *_ in [*made, integers.quantize_int8(values, scale_dtype, True)]:
        assert (np.isfinite(scales[finite]) & (scales[finite] > 0)).all()
        assert np.isnan(scales[~finite]).all()


@pytest.mark.parametrize("symmetric", [True, False])
def test_plain_rounding_misses_by_about_half_a_step_at_most(symmetric):
    for values, group_size, scale_dtype in ordinary_groups():
        decoded, scales = through_int4(values, group_size, symmetric, False, scale_dtype)
        # A scale rounded down to bfloat16 clips up to 15 / 256 of a step more.
        assert (abs(decoded - values.astype(F32)) <= 0.56 * scales.repeat(group_size, 1)).all()


@pytest.mark.parametrize("symmetric", [True, False])
def test_the_search_lessens_the_weighted_error_and_harms_no_group(symmetric):
    values = np.random.default_rng(0).standard_t(6, (4096, 64)).astype(F32)
    plain, searched = (
        np.square(through_int4(values, 64, symmetric, search, BF16)[0] - values)
        for search in (False, True)
    )
    before, after = ((squares * abs(values)).sum(axis=1) for squares in (plain, searched))
    assert (after <= before * 1.0001).all()
    assert after.sum() < (0.8 if symmetric else 0.92) * before.sum()
    assert searched.sum() < plain.sum()


VALUES, CODES, SCALES = np.ones((2, 64), F32), np.ones((2, 32), U8), np.ones((2, 2), F32)
ZEROS = np.ones((2, 2), U8)


@pytest.mark.parametrize(
    ("kernel", "arguments", "error", "message"),
    [
        (integers.quantize_int4, (VALUES, 16, True, False, F32), ValueError, "group_size"),
        (integers.quantize_int4, (VALUES, 128, True, False, F32), ValueError, "whole groups"),
        (integers.quantize_int4, (VALUES[0], 32, True, False, F32), ValueError, "2 dimensions"),
        (integers.quantize_int4, (VALUES, 32, True, False, E4M3), TypeError, "scales"),
        (integers.quantize_int8, (VALUES.astype(E4M3), F32, True), TypeError, "values"),
        (integers.dequantize, (CODES, SCALES, None, 3, 32, 64), ValueError, "bits"),
        (integers.dequantize, (CODES, SCALES, None, 4, 0, 64), ValueError, "group_size"),
        (integers.dequantize, (CODES, SCALES, None, 4, 33, 65), ValueError, "too short"),
        (integers.dequantize, (CODES, SCALES, None, 8, 32, 33), ValueError, "too short"),
        (integers.dequantize, (CODES, SCALES, None, 4, 16, 64), ValueError, "scales"),
        (integers.dequantize, (CODES, SCALES.astype(F16), None, 4, 32, 64), TypeError, "scales"),
        (integers.dequantize, (CODES, SCALES, ZEROS[:1], 4, 32, 64), ValueError, "zeros"),
        (integers.dequantize, (CODES, SCALES, ZEROS.view(I8), 4, 32, 64), TypeError, "zeros"),
        (integers.dequantize, (CODES.view(I8), SCALES, ZEROS, 4, 32, 64), ValueError, "signed"),
        (integers.dequantize, (CODES.view("i4"), SCALES, None, 4, 32, 64), TypeError, "codes"),
        (integers.row_errors, (VALUES[:1], CODES, SCALES, None, 4, 32), ValueError, "reference"),
        (
            _native.integers_quantize_int4,
            (VALUES, 0, False, CODES, SCALES, None),
            ValueError,
            "group_size",
        ),
    ],
)
def test_wrong_arguments_are_refused(kernel, arguments, error, message):
    with pytest.raises(error, match=message):
        kernel(*arguments)
