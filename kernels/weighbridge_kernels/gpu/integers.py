"""Integer codes of 4 or 8 bits stand for (code - zero) * scale, in groups along each row."""

from typing import Any

import torch
import triton.language as tl

from weighbridge_kernels.fp8 import SCALE_OF_ZEROS, SMALLEST_SCALE
from weighbridge_kernels.gpu import errors, floats
from weighbridge_kernels.gpu.elements import (
    INFINITY,
    MAGNITUDE,
    NAN,
    load_floats,
    nearest_bf16_bits,
    store_floats,
)
from weighbridge_kernels.gpu.launch import FLOATS, Value, ceil_div, jit, launch, require
from weighbridge_kernels.gpu.tiling import Tiling, block_maxima, locate
from weighbridge_kernels.integers import OVERSHOOTS, check_group_size

_TILE_ELEMENTS = tl.constexpr(2048)
_SCALE_OF_ZEROS = tl.constexpr(SCALE_OF_ZEROS)
_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)
_OVERSHOOTS = tl.constexpr(OVERSHOOTS)
_CANDIDATES = tl.constexpr(len(OVERSHOOTS))


def quantize_int4(
    values: torch.Tensor, group_size: int, symmetric: bool, search: bool, scale_dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    check_group_size(group_size)
    rows, cols = require("values", values, FLOATS)
    if cols % group_size:
        raise ValueError("values: rows must hold whole groups")
    codes = values.new_empty((rows, cols // 2), dtype=torch.uint8)
    scales = values.new_empty((rows, cols // group_size), dtype=scale_dtype)
    require("scales", scales, FLOATS)
    zeros = None if symmetric else codes.new_empty(scales.shape)
    programs = ceil_div(values.numel(), _TILE_ELEMENTS.value)
    arguments = values, scales.numel(), codes, scales, zeros
    launch(_int4_kernel, programs, *arguments, SIZE=group_size, SEARCH=bool(search))
    return codes, scales, zeros


def quantize_int8(
    values: torch.Tensor, scale_dtype: torch.dtype, signed: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, cols = require("values", values, FLOATS)
    codes = torch.empty_like(values, dtype=torch.int8 if signed else torch.uint8)
    scales = values.new_full((rows, 1), SCALE_OF_ZEROS, dtype=scale_dtype)
    require("scales", scales, FLOATS)
    tiling = Tiling.of(values.shape, (1, max(cols, 1)), whole_blocks=True)
    maxima = floats.amax(values, tiling.block) if tiling.pieces > 1 else None
    tiling.launch(_int8_kernel, values, maxima, codes, scales, OFFSET=0 if signed else 128)
    return codes, scales


def dequantize(
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    bits: int,
    group_size: int,
    columns: int,
    dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    stored = _stored(codes, scales, zeros, bits, group_size, columns)
    values = codes.new_empty((len(codes), columns), dtype=dtype)
    require("dtype", values, FLOATS)
    across = ceil_div(columns, _TILE_ELEMENTS.value)
    launch(_dequantize_kernel, len(codes) * across, values, stored, columns, across)
    return values


def row_errors(
    reference: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    bits: int,
    group_size: int,
) -> torch.Tensor:
    _, columns = require("reference", reference, FLOATS)
    stored = _stored(codes, scales, zeros, bits, group_size, columns)
    return errors.error_sums(reference, (len(codes), columns), _decoded, stored)


def _stored(
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    bits: int,
    group_size: int,
    columns: int,
) -> tuple[Any, ...]:
    """The result is what `_decoded` takes, once the arguments have passed the CPU's checks."""
    if bits not in (4, 8):
        raise ValueError("bits: expected 4 or 8")
    if group_size < 1:
        raise ValueError("group_size: must be positive")
    if columns < 0:
        raise ValueError("columns: must not be negative")
    rows, row_bytes = require("codes", codes, [torch.uint8, torch.int8])
    if row_bytes * 8 < columns * bits:
        raise ValueError("codes: rows are too short for the columns")
    grid = rows, ceil_div(columns, group_size)
    require("scales", scales, [torch.float32], grid)
    if zeros is not None:
        if codes.dtype == torch.int8:
            raise ValueError("zeros: signed codes take none")
        require("zeros", zeros, [torch.uint8], grid)
    return codes, scales, zeros, bits, group_size, row_bytes, grid[1]


@jit
def _nearest(values: Value, low: Value, high: Value) -> Value:
    """The result is the nearest integer within the bounds, as a float. NaN becomes `low`."""
    clamped = tl.minimum(tl.where(values > low, values, low), high)
    return (clamped + 12582912.0) - 12582912.0  # The sum's last place is 1.


@jit
def _stored_scales(exact: Value, scales: Value) -> Value:
    """The result is positive and finite, and a value of the type that `scales` points to."""
    if scales.dtype.element_ty == tl.float16:
        bounded = tl.minimum(tl.maximum(exact, 2.0**-24), 65504.0)
        rounded = bounded.to(tl.float16).to(tl.float32)
        # Subnormals are coarse: rounding down to one would clip the largest values.
        rounded = tl.where((rounded < bounded) & (bounded < 2.0**-14), rounded + 2.0**-24, rounded)
    else:
        rounded = tl.where(exact > _SMALLEST_SCALE, exact, _SMALLEST_SCALE)
        if scales.dtype.element_ty == tl.int16:
            rounded = nearest_bf16_bits(rounded).to(tl.float32, bitcast=True)
    return rounded


@jit
def _plain_scales(reach: Value, limit: Value, scales: Value) -> Value:
    scale = tl.where(reach == 0, _SCALE_OF_ZEROS, _stored_scales(tl.div_rn(reach, limit), scales))
    finite = (reach.to(tl.int32, bitcast=True) & MAGNITUDE) < INFINITY
    return tl.where(finite, scale.to(tl.int32, bitcast=True), NAN).to(tl.float32, bitcast=True)


@jit
def _largest_magnitude(bits: Value, among: Value) -> Value:
    largest = tl.max(tl.where(among, bits & MAGNITUDE, 0), 1, keep_dims=True)
    return largest.to(tl.float32, bitcast=True)


@jit
def _sum_by_halves(sums: Value) -> Value:
    if sums.shape[1] == 1:
        total = sums
    else:
        total = _sum_by_halves(tl.sum(tl.reshape(sums, (sums.shape[0], 2, sums.shape[1] // 2)), 1))
    return total


@jit
def _loss(tile: Value, scale: Value, zero: Value, unit: Value) -> Value:
    """The terms are added as on the CPU: the order decides between near ties."""
    quotients = tile * tl.div_rn(1.0, scale)
    misses = quotients - _nearest(quotients, -8.0 - zero, 7.0 - zero)
    terms = misses * misses * tl.abs(tile * unit)
    pairs = tl.sum(tl.reshape(terms, (tile.shape[0], tile.shape[1] // 2, 2)), 2)
    step = scale * unit
    return _sum_by_halves(pairs) * (step * step)


@jit
def _int4_kernel(
    values: Value,
    count: Value,
    codes: Value,
    scales: Value,
    zeros: Value,
    SIZE: tl.constexpr,
    SEARCH: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = _TILE_ELEMENTS // SIZE
    groups = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None]
    exists = groups < count
    tile = load_floats(values + groups * SIZE + tl.arange(0, SIZE)[None, :], exists)
    bits = tile.to(tl.int32, bitcast=True)
    above, below = _largest_magnitude(bits, bits >= 0), _largest_magnitude(bits, bits < 0)
    # Until they are stored, codes and zeros run from -8 to 7.
    if zeros is None:
        reach = tl.maximum(above, below, propagate_nan=tl.PropagateNan.ALL)
        scale = _plain_scales(reach, 7.5, scales)
        zero = tl.zeros_like(scale)
    else:
        reach = above * 0.5 + below * 0.5
        scale = _plain_scales(reach, 7.5, scales)
        zero = _nearest(tl.div_rn(below, scale) - 8.0, -8.0, 7.0)
    if SEARCH:
        unit = tl.div_rn(1.0, scale)
        least = _loss(tile, scale, zero, unit)
        for index in tl.static_range(_CANDIDATES):
            overshoot = _OVERSHOOTS[index]
            if zeros is None:
                highs, lows = tl.div_rn(above, 7.0 + overshoot), tl.div_rn(below, 8.0 + overshoot)
                tried, tried_zero = _stored_scales(tl.maximum(highs, lows), scales), zero
            else:
                tried = _stored_scales(tl.div_rn(reach, 7.5 + overshoot), scales)
                tried_zero = _nearest(tl.div_rn((below - above) * 0.5, tried) - 0.5, -8.0, 7.0)
            loss = _loss(tile, tried, tried_zero, unit)
            wins = loss < least
            scale, zero = tl.where(wins, tried, scale), tl.where(wins, tried_zero, zero)
            least = tl.where(wins, loss, least)
    store_floats(scales + groups, scale, exists)
    if zeros is not None:
        tl.store(zeros + groups, (zero.to(tl.int32) + 8).to(tl.uint8), exists)
    nibbles = _nearest(tl.div_rn(tile, scale) + zero, -8.0, 7.0).to(tl.int32) + 8
    low, high = tl.split(tl.reshape(nibbles, (GROUPS, SIZE // 2, 2)))
    pointers = codes + groups * (SIZE // 2) + tl.arange(0, SIZE // 2)[None, :]
    tl.store(pointers, (low | (high << 4)).to(tl.uint8), exists)


@jit
def _int8_kernel(
    values: Value,
    maxima: Value,
    codes: Value,
    scales: Value,
    geometry: Value,
    TILE: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    rows, exists, offsets, inside = locate(geometry, TILE)
    tile = load_floats(values + offsets, inside)
    scale = _plain_scales(block_maxima(tile, maxima, rows, exists), 127.5, scales)
    store_floats(scales + rows, scale, exists)  # Every piece of a row stores the same.
    steps = _nearest(tl.div_rn(tile, scale), -128.0, 127.0).to(tl.int32)
    tl.store(codes + offsets, (steps + OFFSET).to(codes.dtype.element_ty), inside)


@jit
def _dequantize_kernel(values: Value, stored: Value, cols: Value, across: Value) -> None:
    program = tl.program_id(0).to(tl.int64)
    row, col = program // across, program % across * _TILE_ELEMENTS + tl.arange(0, _TILE_ELEMENTS)
    offsets, inside = row * cols + col, col < cols
    store_floats(values + offsets, _decoded(stored, row, col, offsets, inside), inside)


@jit
def _decoded(stored: Value, row: Value, col: Value, offsets: Value, inside: Value) -> Value:
    codes, scales, _, bits, group_size, row_bytes, across = stored
    first_bit, group, middle = col * bits, row * across + col // group_size, 1 << (bits - 1)
    byte = tl.load(codes + row * row_bytes + (first_bit >> 3), inside, other=0).to(tl.int32)
    code = (byte >> (first_bit & 7).to(tl.int32)) & (2 * middle - 1)
    if codes.dtype.element_ty == tl.int8:
        code ^= middle
    zero = middle if stored[2] is None else tl.load(stored[2] + group, inside, other=0).to(tl.int32)
    return (code - zero).to(tl.float32) * tl.load(scales + group, inside, other=0)
