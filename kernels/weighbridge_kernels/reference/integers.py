"""This is the reference for `weighbridge_kernels.integers`."""

import numpy as np

from weighbridge_kernels.dtypes import F16, F32, I8, U8, Array, DType
from weighbridge_kernels.fp8 import SMALLEST_SCALE, scales_for
from weighbridge_kernels.integers import OVERSHOOTS
from weighbridge_kernels.reference import errors, floats


@np.errstate(all="ignore")
def quantize_int4(
    values: Array, group_size: int, symmetric: bool, search: bool, scale_dtype: DType
) -> tuple[Array, Array, Array | None]:
    rows, cols = values.shape
    groups = values.astype(F32).reshape(-1, group_size)
    above = groups.max(axis=1, keepdims=True, initial=0)
    below = -groups.min(axis=1, keepdims=True, initial=0)
    reach = np.maximum(above, below) if symmetric else above / 2 + below / 2
    scales = _plain_scales(reach, 7.5, scale_dtype)
    # Until they are stored, codes and zeros run from -8 to 7.
    zeros = np.zeros_like(scales) if symmetric else _nearest_code(below / scales - 8, 4)
    if search:
        plain = scales
        least = _loss(groups, scales, zeros, plain)
        for overshoot in OVERSHOOTS:
            tried, tried_zeros = _candidate(above, below, overshoot, symmetric, scale_dtype)
            loss = _loss(groups, tried, tried_zeros, plain)
            wins = loss < least
            scales, zeros = np.where(wins, tried, scales), np.where(wins, tried_zeros, zeros)
            least = np.where(wins, loss, least)
    codes = (_nearest_code(groups / scales + zeros, 4) + 8).astype(U8).reshape(rows, cols)
    grid = rows, cols // group_size
    return (
        codes[:, 0::2] | codes[:, 1::2] << 4,
        scales.astype(scale_dtype).reshape(grid),
        None if symmetric else (zeros + 8).astype(U8).reshape(grid),
    )


@np.errstate(all="ignore")
def quantize_int8(values: Array, scale_dtype: DType, signed: bool) -> tuple[Array, Array]:
    values = values.astype(F32)
    scales = _plain_scales(np.abs(values).max(axis=1, keepdims=True, initial=0), 127.5, scale_dtype)
    codes = _nearest_code(values / scales, 8)
    return codes.astype(I8) if signed else (codes + 128).astype(U8), scales.astype(scale_dtype)


@np.errstate(all="ignore")
def dequantize(
    codes: Array,
    scales: Array,
    zeros: Array | None,
    bits: int,
    group_size: int,
    columns: int,
    dtype: DType = F32,
) -> Array:
    column, middle = np.arange(columns), 1 << (bits - 1)
    group, first_bit = column // group_size, column * bits
    unsigned = codes.view(U8)[:, first_bit // 8] >> first_bit % 8 & (1 << bits) - 1
    if codes.dtype == I8:
        unsigned ^= middle
    steps = unsigned - (middle if zeros is None else zeros[:, group])
    return floats.cast(np.ascontiguousarray(steps.astype(F32) * scales[:, group]), dtype)


def row_errors(
    reference: Array, codes: Array, scales: Array, zeros: Array | None, bits: int, group_size: int
) -> Array:
    decoded = dequantize(codes, scales, zeros, bits, group_size, reference.shape[1])
    return errors.row_errors(reference, decoded)


def _nearest_code(values: Array, bits: int) -> Array:
    """The code is signed, and the lowest one for NaN."""
    middle = 1 << (bits - 1)
    codes: Array = np.rint(np.fmin(np.fmax(values, -middle), middle - 1))
    return codes


def _plain_scales(reach: Array, limit: float, dtype: DType) -> Array:
    scales = scales_for(reach, limit, dtype).astype(F32)
    capped = np.minimum(scales, np.finfo(np.float16).max) if dtype == F16 else scales
    return np.where(np.isfinite(reach), capped, np.nan)


def _stored_scales(exact: Array, dtype: DType) -> Array:
    return _plain_scales(np.maximum(exact, SMALLEST_SCALE), 1, dtype)


def _candidate(
    above: Array, below: Array, overshoot: float, symmetric: bool, dtype: DType
) -> tuple[Array, Array]:
    """The candidate is a scale and a zero for each group."""
    if symmetric:
        scales = _stored_scales(np.maximum(above / (7 + overshoot), below / (8 + overshoot)), dtype)
        return scales, np.zeros_like(scales)
    scales = _stored_scales((above / 2 + below / 2) / (7.5 + overshoot), dtype)
    return scales, _nearest_code((below - above) / 2 / scales - 0.5, 4)


def _loss(groups: Array, scales: Array, zeros: Array, plain_scales: Array) -> Array:
    """The loss is in units of the plain scale, so that it stays within float32's range."""
    unit = 1 / plain_scales
    quotients = groups * (1 / scales)
    misses = quotients - np.rint(np.clip(quotients, -8 - zeros, 7 - zeros))
    terms = np.square(misses) * np.abs(groups * unit)
    # Neighbours are added first, and then halves: the order decides between near ties.
    sums = terms[:, 0::2] + terms[:, 1::2]
    while sums.shape[1] > 1:
        sums = np.add(*np.split(sums, 2, axis=1))
    loss: Array = sums * np.square(scales * unit)
    return loss
