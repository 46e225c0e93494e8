"""What the bindings accept, and what they refuse before touching memory."""

import numpy as np
import pytest

from tests.kernels.arrays import unaligned_and_read_only
from weighbridge_kernels import _native, errors, floats, fp8
from weighbridge_kernels.dtypes import BF16, E4M3, F16, F32, FLOATS

VALUES = np.ones((4, 6), F32)
CODES = np.ones((4, 6), E4M3)
SCALES = np.ones((2, 2), F32)
BLOCK = (2, 3)


def run_every_kernel(values, codes, scales):
    return [
        floats.cast(values, F16 if values.dtype == BF16 else BF16),
        floats.amax(values, BLOCK),
        errors.row_errors(values, values),
        fp8.quantize(values, scales, BLOCK),
        *fp8.quantize_rows(values, 448),
        fp8.dequantize(codes, scales, BLOCK),
        fp8.row_errors(values, codes, scales, BLOCK),
    ]


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_unaligned_read_only_inputs_give_the_same_results(dtype):
    random = np.random.default_rng(0)
    values = random.normal(size=(4, 90)).astype(dtype)
    inputs = (values, values.astype(E4M3), random.uniform(1, 2, (2, 30)).astype(F32))
    moved = run_every_kernel(*map(unaligned_and_read_only, inputs))
    for found, expected in zip(moved, run_every_kernel(*inputs), strict=True):
        assert found.tobytes() == expected.tobytes()


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(("shape", "grid"), [((0, 6), (0, 2)), ((4, 0), (2, 0)), ((0, 0), (0, 0))])
def test_empty_inputs(shape, grid):
    results = run_every_kernel(np.ones(shape, BF16), np.ones(shape, E4M3), np.ones(grid, F32))
    sums, row_scales = (shape[0], 3), (shape[0], 1)
    expected_shapes = [shape, grid, sums, shape, shape, row_scales, shape, sums]
    assert [result.shape for result in results] == expected_shapes
    assert not results[-1].any()


@pytest.mark.parametrize(
    ("kernel", "arguments", "error", "message"),
    [
        (floats.amax, (VALUES[0], BLOCK), ValueError, "2 dimensions"),
        (floats.amax, (VALUES, (0, 1)), ValueError, "block"),
        (floats.amax, (VALUES.T, BLOCK), TypeError, "C-contiguous"),
        (floats.amax, (VALUES.astype(np.uint16), BLOCK), TypeError, "uint16"),
        (floats.amax, (VALUES.astype(">f4"), BLOCK), TypeError, ">f4"),
        (floats.amax, (CODES, BLOCK), TypeError, "values: expected bfloat16"),
        (floats.cast, (VALUES, E4M3), TypeError, "output: expected bfloat16"),
        (errors.row_errors, (VALUES, VALUES[:3]), ValueError, r"candidate.*\(4, 6\).*\(3, 6\)"),
        (fp8.quantize, (VALUES, SCALES[:1], BLOCK), ValueError, r"scales.*\(2, 2\).*\(1, 2\)"),
        (fp8.quantize, (VALUES, SCALES.astype(F16), BLOCK), TypeError, "scales: expected float32"),
        (fp8.quantize, (VALUES, SCALES, (2, -3)), ValueError, "block"),
        (fp8.quantize_rows, (VALUES[0], 448), ValueError, "2 dimensions"),
        (fp8.quantize_rows, (VALUES, 0), ValueError, "limit"),
        (fp8.scales_for, (SCALES, 449, F32), ValueError, "limit"),
        (fp8.dequantize, (VALUES, SCALES, BLOCK), TypeError, "codes"),
        (fp8.row_errors, (VALUES, CODES[:3], SCALES, BLOCK), ValueError, "codes"),
    ],
)
def test_wrong_arguments_raise(kernel, arguments, error, message):
    with pytest.raises(error, match=message):
        kernel(*arguments)


@pytest.mark.parametrize(
    ("output", "error"),
    [
        (np.empty((4, 12), F16)[:, ::2], TypeError),
        (unaligned_and_read_only(np.empty((4, 6), F16)), TypeError),
        (np.empty((4, 5), F16), ValueError),
    ],
    ids=["strided", "read-only", "short"],
)
def test_an_output_that_cannot_take_the_result_is_refused(output, error):
    with pytest.raises(error):
        _native.floats_cast(VALUES, output)
