"""FP4 E2M1 codes, two a byte. Rows hold whole blocks, so a matrix is just a list of blocks."""

from typing import Any

import torch
import triton.language as tl

from weighbridge_kernels.fp4 import MXFP4_BLOCK, NVFP4_BLOCK, check_global_scale
from weighbridge_kernels.gpu import errors
from weighbridge_kernels.gpu.elements import (
    INFINITY,
    MAGNITUDE,
    NAN,
    SIX,
    decode_e2m1,
    decode_e4m3,
    encode_e2m1,
    encode_e4m3,
    load_floats,
    mxfp4_exponent,
    store_floats,
)
from weighbridge_kernels.gpu.launch import E4M3, FLOATS, Value, ceil_div, jit, launch, require

_BLOCKS = tl.constexpr(128)
"""Of one program: one for each of its threads."""


def quantize_nvfp4(
    values: torch.Tensor, global_scale: float, search: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    check_global_scale(global_scale)
    codes, scales = _outputs(values, NVFP4_BLOCK)
    _launch(_nvfp4_kernel, scales, values, float(global_scale), codes, SEARCH=bool(search))
    return codes, scales.view(E4M3)


def quantize_mxfp4(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    codes, scales = _outputs(values, MXFP4_BLOCK)
    _launch(_mxfp4_kernel, scales, values, codes)
    return codes, scales


def dequantize(
    codes: torch.Tensor,
    scales: torch.Tensor,
    factors: torch.Tensor,
    block: int,
    dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    values = codes.new_empty(_decoded_shape(codes, scales, factors, block), dtype=dtype)
    require("dtype", values, FLOATS)
    _launch(_dequantize_kernel, scales, codes, factors, values, SIZE=block)
    return values


def row_errors(
    reference: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    factors: torch.Tensor,
    block: int,
) -> torch.Tensor:
    shape = _decoded_shape(codes, scales, factors, block)
    stored = codes, scales.view(torch.uint8), factors, block.bit_length() - 1
    return errors.error_sums(reference, shape, _decoded, stored)


def _scales_shape(rows: int, cols: int, block: int) -> tuple[int, int]:
    if block not in (NVFP4_BLOCK, MXFP4_BLOCK):
        raise ValueError("block: expected 16 or 32")
    if cols % block:
        raise ValueError("values: rows must hold whole blocks")
    return rows, cols // block


def _outputs(values: torch.Tensor, block: int) -> tuple[torch.Tensor, torch.Tensor]:
    rows, cols = require("values", values, FLOATS)
    scales = values.new_empty(_scales_shape(rows, cols, block), dtype=torch.uint8)
    return scales.new_empty((rows, cols // 2)), scales


def _decoded_shape(
    codes: torch.Tensor, scales: torch.Tensor, factors: torch.Tensor, block: int
) -> tuple[int, int]:
    rows, pairs = require("codes", codes, [torch.uint8])
    kinds = [torch.uint8, E4M3, torch.float8_e8m0fnu]
    require("scales", scales, kinds, _scales_shape(rows, 2 * pairs, block))
    require("factors", factors, [torch.float32], (1, 256))
    return rows, 2 * pairs


def _launch(kernel: Any, scales: torch.Tensor, *arguments: Any, **constants: Any) -> None:
    count = scales.numel()
    launch(kernel, ceil_div(count, _BLOCKS.value), scales, count, *arguments, **constants)


@jit
def _own_blocks(count: Value) -> Value:
    blocks = tl.program_id(0).to(tl.int64) * _BLOCKS + tl.arange(0, _BLOCKS)
    return blocks, blocks < count


@jit
def _load_blocks(values: Value, blocks: Value, exists: Value, SIZE: tl.constexpr) -> Value:
    """Their values, and the bits of their largest magnitudes."""
    tile = load_floats(values + blocks[:, None] * SIZE + tl.arange(0, SIZE), exists[:, None])
    return tile, tl.max(tile.to(tl.int32, bitcast=True) & MAGNITUDE, 1)


@jit
def _store_codes(codes: Value, blocks: Value, exists: Value, tile: Value, divisors: Value) -> None:
    PAIRS: tl.constexpr = tile.shape[1] // 2
    nibbles = encode_e2m1(tl.div_rn(tile, divisors[:, None]))
    low, high = tl.split(tl.reshape(nibbles, (_BLOCKS, PAIRS, 2)))
    pointers = codes + blocks[:, None] * PAIRS + tl.arange(0, PAIRS)
    tl.store(pointers, (low | (high << 4)).to(tl.uint8), exists[:, None])


@jit
def _squared_error(columns: Value, scale_codes: Value, unit: Value) -> Value:
    """Added from left to right, as on the CPU: the order decides between near ties."""
    scale = decode_e4m3(scale_codes)
    reciprocal = tl.div_rn(1.0, scale * unit)
    total = tl.zeros((_BLOCKS,), tl.float32)
    for index in tl.static_range(16):
        quotient = columns[index] * reciprocal
        clamped = tl.minimum(quotient.to(tl.int32, bitcast=True), SIX)
        # 2^22 times the value's power of two: adding it rounds to E2M1's step.
        rounder = tl.maximum(clamped & INFINITY, 127 << 23).to(tl.float32, bitcast=True) * 4194304.0
        error = quotient - ((clamped.to(tl.float32, bitcast=True) + rounder) - rounder)
        total += error * error
    return total * (scale * scale)


@jit
def _best_scale_codes(starts: Value, exists: Value, defaults: Value, unit: Value) -> Value:
    # Loaded again, from the cache, so that each thread holds one whole block.
    columns = ()
    for index in tl.static_range(16):
        columns += (tl.abs(load_floats(starts + index, exists)),)  # type: ignore[assignment]
    best, least = defaults, _squared_error(columns, defaults, unit)
    for step in range(8):
        offset = tl.where(step < 2, step - 2, step - 1)  # -2 to 6, without 0
        tried = tl.minimum(tl.maximum(defaults + offset, 0x01), 0x7E)
        error = _squared_error(columns, tried, unit)
        best = tl.where(error < least, tried, best)
        least = tl.where(error < least, error, least)
    return best


@jit
def _nvfp4_kernel(
    scales: Value,
    count: Value,
    values: Value,
    global_scale: Value,
    codes: Value,
    SEARCH: tl.constexpr,
) -> None:
    blocks, exists = _own_blocks(count)
    tile, amax = _load_blocks(values, blocks, exists, 16)
    unit = tl.cast(global_scale, tl.float32)
    exact = tl.div_rn(amax.to(tl.float32, bitcast=True), 6.0 * unit)
    chosen = encode_e4m3(tl.where(exact == 0, 1.0, tl.maximum(exact, 2.0**-9))).to(tl.int32)
    if SEARCH:
        chosen = _best_scale_codes(values + blocks * 16, exists, chosen, unit)
    chosen = tl.where(amax < INFINITY, chosen, 0x7F)
    tl.store(scales + blocks, chosen.to(tl.uint8), exists)
    _store_codes(codes, blocks, exists, tile, decode_e4m3(chosen) * unit)


@jit
def _mxfp4_kernel(scales: Value, count: Value, values: Value, codes: Value) -> None:
    blocks, exists = _own_blocks(count)
    tile, amax = _load_blocks(values, blocks, exists, 32)
    exponent = tl.maximum(mxfp4_exponent(amax), 0)
    power = tl.where(exponent == 0, 1 << 22, exponent << 23)  # 2^-127 is subnormal
    tl.store(scales + blocks, tl.where(amax < INFINITY, exponent, 0xFF).to(tl.uint8), exists)
    divisors = tl.where(amax < INFINITY, power, NAN).to(tl.float32, bitcast=True)
    _store_codes(codes, blocks, exists, tile, divisors)


@jit
def _dequantize_kernel(
    scales: Value, count: Value, codes: Value, factors: Value, values: Value, SIZE: tl.constexpr
) -> None:
    blocks, exists = _own_blocks(count)
    factor = tl.load(factors + tl.load(scales + blocks, exists, other=0).to(tl.int32))
    pointers = codes + blocks[:, None] * (SIZE // 2) + tl.arange(0, SIZE // 2)
    pairs = tl.load(pointers, exists[:, None], other=0).to(tl.int32)
    tile = decode_e2m1(tl.reshape(tl.join(pairs, pairs >> 4), (_BLOCKS, SIZE))) * factor[:, None]
    store_floats(values + blocks[:, None] * SIZE + tl.arange(0, SIZE), tile, exists[:, None])


@jit
def _decoded(stored: Value, row: Value, col: Value, offsets: Value, inside: Value) -> Value:
    codes, scales, factors, block_bits = stored
    pairs = tl.load(codes + (offsets >> 1), inside, other=0).to(tl.int32)
    scale = tl.load(scales + (offsets >> block_bits), inside, other=0).to(tl.int32)
    factor = tl.load(factors + scale, inside, other=0)
    return decode_e2m1(tl.where((col & 1) == 0, pairs, pairs >> 4)) * factor
