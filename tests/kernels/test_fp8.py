import numpy as np
import pytest

from tests.kernels.arrays import (
    assert_same_bits,
    assert_same_sums,
    every_value,
    hard_inputs,
    ragged_cases,
    staircase_cases,
)
from weighbridge_kernels import errors, floats, fp8
from weighbridge_kernels.dtypes import BF16, E4M3, F16, F32, FLOATS
from weighbridge_kernels.reference import fp8 as reference

each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
each_instruction_set = pytest.mark.usefixtures("instruction_set")


@each_instruction_set
@each_float
@pytest.mark.parametrize("scale", [1, 0.0123, 7, 2.0**-126, 3e35])
def test_quantize_equals_the_reference_on_every_value_and_tie(dtype, scale):
    values = hard_inputs(dtype)
    arguments = (values, np.float32([[scale]]), values.shape)
    assert fp8.quantize(*arguments).tobytes() == reference.quantize(*arguments).tobytes()


@each_instruction_set
def test_bfloat16_equals_the_reference_under_any_scale():
    for values, scales, block in staircase_cases():
        found, expected = (each.quantize(values, scales, block) for each in (fp8, reference))
        assert found.tobytes() == expected.tobytes()


@each_instruction_set
@each_float
@pytest.mark.parametrize("scale", [1, 0.0123, 2.0**-126, 3e36])
def test_dequantize_equals_the_reference_on_every_code(dtype, scale):
    arguments = (every_value(E4M3), np.float32([[scale]]), (1, 256), dtype)
    assert_same_bits(fp8.dequantize(*arguments), reference.dequantize(*arguments))


@each_instruction_set
def test_block_kernels_equal_the_reference_on_ragged_shapes():
    for values, block in ragged_cases():
        scales = fp8.scales_for(floats.amax(values, block), 448, F32)
        codes = fp8.quantize(values, scales, block)
        assert_same_bits(codes, reference.quantize(values, scales, block))
        stored = (codes, scales, block)
        assert_same_bits(
            fp8.dequantize(*stored, values.dtype), reference.dequantize(*stored, values.dtype)
        )
        assert_same_sums(fp8.row_errors(values, *stored), reference.row_errors(values, *stored))


@each_instruction_set
@pytest.mark.parametrize("limit", [448, 224, 100.1])
def test_quantize_rows_equals_the_reference(limit):
    inputs = [values for values, _ in ragged_cases()]
    inputs += [every_value(BF16), every_value(F16), np.zeros((2, 5), F32)]
    for values in inputs:
        codes, scales = fp8.quantize_rows(values, limit)
        expected_codes, expected_scales = reference.quantize_rows(values, limit)
        assert_same_bits(codes, expected_codes)
        assert_same_bits(scales, expected_scales)


@each_instruction_set
@pytest.mark.parametrize("magnitude", [1e-38, 1e-30, 1, 1e30])
def test_weights_of_any_magnitude_keep_their_quality(magnitude):
    values = (np.random.default_rng(0).normal(size=(4, 999)) * magnitude).astype(BF16)
    stored = (*fp8.quantize_rows(values, 448), (1, 999))
    sums = fp8.row_errors(values, *stored)
    assert_same_sums(sums, errors.row_errors(values, fp8.dequantize(*stored)))
    assert (10 * np.log10(sums[:, 0] / sums[:, 1]) > 30).all()


@each_instruction_set
def test_row_errors_show_a_nan_code():
    values = np.ones((2, 19), BF16)
    codes, scales = fp8.quantize_rows(values, 448)
    codes.view(np.uint8)[1, 18] = 0xFF
    assert np.isnan(fp8.row_errors(values, codes, scales, (1, 19))[:, 1]).tolist() == [False, True]


@each_float
def test_scales_are_positive_and_never_clip_more_than_their_rounding(dtype):
    amax = floats.cast(every_value(BF16), F32).ravel()
    amax = amax[~np.signbit(amax) & (amax < 1e7)]
    scales = fp8.scales_for(amax, 448, dtype)
    assert scales.dtype == dtype
    assert (scales > 0).all()
    assert (amax / scales.astype(F32) <= 448 * (1 + 2**-8)).all()


@each_float
def test_scales_of_special_values(dtype):
    scales = fp8.scales_for(np.float32([0, 896, np.inf, np.nan]), 448, dtype)
    assert_same_bits(scales, np.array([2.0**-23, 2, np.inf, np.nan], dtype))
    assert_same_bits(fp8.scales_for(np.array(112, F32), 224, dtype), np.array(0.5, dtype))
