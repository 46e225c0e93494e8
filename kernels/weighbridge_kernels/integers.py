"""Integer codes of 4 or 8 bits stand for (code - zero) * scale, in groups along each row."""

import numpy as np

from weighbridge_kernels import _native
from weighbridge_kernels.backend import replaceable
from weighbridge_kernels.blocks import grid_shape
from weighbridge_kernels.dtypes import F32, I8, U8, Array, DType, native_view

INT4_GROUP_SIZES = (32, 64, 128)

OVERSHOOTS = (-0.75, -0.375, 0, 0.375, 0.75)
"""The search tries scales that put a group's extremes this many steps past the outermost codes."""


@replaceable
def quantize_int4(
    values: Array, group_size: int, symmetric: bool, search: bool, scale_dtype: DType
) -> tuple[Array, Array, Array | None]:
    """The result is codes [rows, cols / 2], and scales and zeros [rows, cols / group_size].

    Codes and zeros run from 0 to 15, and the even column has the low nibble. Symmetric groups have
    no zeros: theirs is 8. The scales are compressed-tensors', unless `search` finds better ones.
    A group that holds NaN or infinity gets a NaN scale; all others are positive and finite.
    """
    check_group_size(group_size)
    codes = np.empty(grid_shape(values.shape, (1, 2)), U8)
    scales = np.empty(grid_shape(values.shape, (1, group_size)), scale_dtype)
    zeros = None if symmetric else np.empty(scales.shape, U8)
    _native.integers_quantize_int4(
        native_view(values), group_size, search, codes, native_view(scales), zeros
    )
    return codes, scales, zeros


@replaceable
def quantize_int8(values: Array, scale_dtype: DType, signed: bool) -> tuple[Array, Array]:
    """The result is int8 codes, or uint8 with an offset of 128, and scales [rows, 1].

    A scale is amax / 127.5, as in compressed-tensors, or NaN if the row holds NaN or infinity.
    """
    codes = np.empty(values.shape, I8 if signed else U8)
    scales = np.empty((*values.shape[:1], 1), scale_dtype)
    _native.integers_quantize_int8(native_view(values), codes, native_view(scales))
    return codes, scales


@replaceable
def dequantize(
    codes: Array,
    scales: Array,
    zeros: Array | None,
    bits: int,
    group_size: int,
    columns: int,
    dtype: DType = F32,
) -> Array:
    """The result [rows, columns] is (code - zero) * scale in float32, rounded to `dtype`.

    Rows of `codes` may end in padding, and their last group may be partial. Without `zeros`, the
    zero of uint8 codes is 2^(bits - 1). Codes in an int8 array are signed, and take no `zeros`.
    """
    values = np.empty((*codes.shape[:1], columns), dtype)
    _native.integers_dequantize(
        codes, native_view(scales), zeros, bits, group_size, native_view(values)
    )
    return values


@replaceable
def row_errors(
    reference: Array, codes: Array, scales: Array, zeros: Array | None, bits: int, group_size: int
) -> Array:
    """The result is `errors.row_errors` against the float32 values, which are never stored."""
    sums = np.empty((*reference.shape[:1], 3), np.float64)
    _native.integers_row_errors(
        native_view(reference), codes, native_view(scales), zeros, bits, group_size, sums
    )
    return sums


def check_group_size(group_size: int) -> None:
    if group_size not in INT4_GROUP_SIZES:
        raise ValueError(f"group_size: expected 32, 64 or 128, found {group_size}")
