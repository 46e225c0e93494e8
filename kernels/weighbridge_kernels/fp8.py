"""FP8 E4M3 with one float32 scale per block: a value is about code * scale."""

import numpy as np

from weighbridge_kernels import _native, floats
from weighbridge_kernels.backend import replaceable
from weighbridge_kernels.blocks import Block
from weighbridge_kernels.dtypes import E4M3, F16, F32, Array, DType, native_view

E4M3_MAX = 448.0

# What compressed-tensors stores for a block of zeros; all three float types hold it.
SCALE_OF_ZEROS = 2.0**-23
# The smallest normal float32: hardware that flushes subnormals would read less as zero.
SMALLEST_SCALE = 2.0**-126


def scales_for(amax: Array, limit: float, dtype: DType) -> Array:
    """Scales that map each `amax` to `limit`: divided in float32, then rounded to `dtype`.

    A scale is never zero. NaN and infinity propagate; a scale beyond `dtype` is infinite.
    """
    check_limit(limit)
    maxima = np.asarray(amax, F32)
    with np.errstate(all="ignore"):
        exact = np.maximum(maxima / np.float32(limit), np.float32(SMALLEST_SCALE))
        scales = exact.astype(dtype)
        if dtype == F16:
            # Its subnormals are coarse: rounding down to one would clip the largest values.
            clips = (scales < exact) & (exact < np.finfo(np.float16).smallest_normal)
            scales = np.where(clips, np.nextafter(scales, np.float16(np.inf)), scales)
    return np.where(maxima == 0, np.array(SCALE_OF_ZEROS, dtype), scales)


@replaceable
def quantize(values: Array, scales: Array, block: Block) -> Array:
    """Divide in float32, clamp to 448 and round once to nearest even. NaN becomes code 0x7F."""
    codes = np.empty(values.shape, E4M3)
    _native.fp8_quantize(native_view(values), native_view(scales), block, native_view(codes))
    return codes


@replaceable
def quantize_rows(values: Array, limit: float) -> tuple[Array, Array]:
    """Codes and float32 scales [rows, 1]: `amax`, `scales_for` and `quantize` in one pass."""
    check_limit(limit)
    codes = np.empty(values.shape, E4M3)
    scales = np.empty((*values.shape[:1], 1), F32)
    _native.fp8_quantize_rows(native_view(values), limit, native_view(codes), scales)
    return codes, scales


@replaceable
def quantize_blocks(values: Array, block: Block, limit: float) -> tuple[Array, Array]:
    """Codes and a float32 scale for each block: `amax`, `scales_for` and `quantize`."""
    scales = scales_for(floats.amax(values, block), limit, F32)
    return quantize(values, scales, block), scales


@replaceable
def dequantize(codes: Array, scales: Array, block: Block, dtype: DType = F32) -> Array:
    """Multiply in float32, then round to `dtype`."""
    values = np.empty(codes.shape, dtype)
    _native.fp8_dequantize(native_view(codes), native_view(scales), block, native_view(values))
    return values


@replaceable
def row_errors(reference: Array, codes: Array, scales: Array, block: Block) -> Array:
    """`errors.row_errors` against the dequantized float32 values, which are never stored."""
    sums = np.empty((*reference.shape[:1], 3), np.float64)
    _native.fp8_row_errors(
        native_view(reference), native_view(codes), native_view(scales), block, sums
    )
    return sums


def check_limit(limit: float) -> None:
    if not 0 < limit <= E4M3_MAX:
        raise ValueError(f"limit: expected above 0 and at most {E4M3_MAX:g}, found {limit}")
