import numpy as np
import pytest
import torch

from tests.kernels.arrays import assert_same_bits, ragged_cases, unaligned_and_read_only
from weighbridge_kernels import int8
from weighbridge_kernels.dtypes import F32, FLOATS
from weighbridge_kernels.reference import int8 as reference

pytestmark = pytest.mark.usefixtures("instruction_set")


def test_ragged_shapes_equal_the_reference():
    for values, _ in ragged_cases():
        codes, scales = int8.quantize_rows(unaligned_and_read_only(values))
        for found, expected in zip((codes, scales), reference.quantize_rows(values), strict=True):
            assert_same_bits(found, expected)
        for dtype in FLOATS:
            expected = reference.dequantize(codes, scales, dtype)
            assert_same_bits(int8.dequantize(codes, scales, dtype), expected)


def test_ties_round_as_in_torch():
    values = np.arange(-127, 127.25, 0.25, dtype=F32).reshape(1, -1)
    codes, scales = int8.quantize_rows(values)
    assert scales.tolist() == [[1]]
    np.testing.assert_array_equal(codes, torch.from_numpy(values).round().to(torch.int8))


def test_zeros_get_a_usable_scale_and_what_is_not_finite_shows_in_its_own():
    codes, scales = int8.quantize_rows(np.float32([[0, 0], [1, np.nan], [1, np.inf]]))
    assert scales[0] > 0 and not codes[0].any()
    assert np.isfinite(scales).ravel().tolist() == [True, False, False]
