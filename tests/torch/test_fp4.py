"""The swizzling operations, the shape functions and the FP4 tensor type."""

import random

import pytest
import torch

from tests.formats.tiny import assert_same_bytes
from tests.golden import golden_tensors
from weighbridge.torch.fp4 import (
    Fp4QuantizedTensor,
    compute_swizzled_sf_shape,
    fp4_scale_infer_shape,
    get_fp4_shape,
)

ops = torch.ops.weighbridge


@pytest.mark.parametrize("case", ["s32x2", "s128x4", "s130x6", "s256x8", "batch"])
@pytest.mark.parametrize("size", [16, 32])
def test_golden_swizzles(case, size):
    golden = golden_tensors("swizzle")
    linear, tiled = golden[f"{case}.in"], golden[f"{case}.out"]
    rows, cols = linear.shape[-2], linear.shape[-1] * size
    assert torch.equal(ops.swizzle_sf(linear, rows, cols, size), tiled)
    assert torch.equal(ops.unswizzle_sf(tiled, rows, cols, size), linear.flatten(0, -2))


def test_golden_reswizzle():
    golden = golden_tensors("swizzle")
    assert torch.equal(ops.reswizzle_sf(golden["reswizzle.in"], 100, 96), golden["reswizzle.out"])


@pytest.mark.parametrize("seed", range(10))
def test_each_scale_lies_at_the_offset_that_the_kernels_compute(seed):
    draw = random.Random(seed).randint
    parts, rows, cols = draw(1, 3), draw(1, 300), draw(1, 200)
    linear = torch.randint(1, 256, (parts * rows, -(-cols // 16)), dtype=torch.uint8)
    padded_rows, padded_cols = compute_swizzled_sf_shape(*linear.shape)
    r, c = torch.arange(parts * rows)[:, None], torch.arange(linear.shape[1])
    offsets = r // 128 * 128 * padded_cols + c // 4 * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    expected = torch.zeros(padded_rows * padded_cols, dtype=torch.uint8)
    expected[offsets] = linear
    assert torch.equal(ops.swizzle_sf(linear, parts * rows, cols), expected)
    assert torch.equal(ops.reswizzle_sf(ops.swizzle_sf(linear, rows, cols), rows, cols), expected)


@pytest.mark.parametrize(("rows", "cols"), [(100, 96), (128, 64)])
def test_opcheck(rows, cols):
    linear = torch.randint(0, 127, (3, rows, cols // 16), dtype=torch.uint8)
    tiled = ops.swizzle_sf(linear, rows, cols)
    for op, sf in ((ops.swizzle_sf, linear), (ops.unswizzle_sf, tiled), (ops.reswizzle_sf, tiled)):
        torch.library.opcheck(op.default, (sf, rows, cols))
    as_floats = ops.swizzle_sf(linear.view(torch.float8_e4m3fn), rows, cols)
    assert as_floats.dtype == torch.float8_e4m3fn
    assert_same_bytes(as_floats, tiled)


def test_wrong_sizes_are_refused():
    with pytest.raises(ValueError, match="no whole number"):
        ops.unswizzle_sf(torch.zeros(600, dtype=torch.uint8), 100, 96)
    with pytest.raises(ValueError, match="one-byte"):
        ops.swizzle_sf(torch.zeros(100, 6), 100, 96)
    with pytest.raises(ValueError, match="multiple of 16"):
        get_fp4_shape([4, 200])
    with pytest.raises(ValueError, match="NaN"):
        Fp4QuantizedTensor.quantize(torch.full((2, 16), torch.nan))


@pytest.mark.parametrize("swizzled", [False, True])
def test_the_tensor_type_holds_modelopt_s_bytes_in_the_shapes_foretold(swizzled):
    golden = golden_tensors("nvfp4")
    values = golden["a.in"].reshape(2, 16, 128)
    tensor = Fp4QuantizedTensor.quantize(values, swizzled=swizzled, scale_search=False)
    assert tensor.is_sf_swizzled == swizzled
    assert_same_bytes(tensor.fp4_tensor.flatten(0, 1), golden["a.modelopt.weight"])
    scales = golden["a.modelopt.weight_scale" + "_swizzled" * swizzled]
    assert_same_bytes(tensor.scaling_factor, scales)
    assert torch.equal(tensor.dequantize(), golden["a.modelopt.dequant"].reshape(values.shape))
    assert get_fp4_shape(values.shape, 16, swizzled) == (list(tensor.shape), scales.numel())
    assert (
        fp4_scale_infer_shape([values.shape]) == golden["a.modelopt.weight_scale_swizzled"].numel()
    )
