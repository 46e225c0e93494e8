"""FP8 E4M3 with one float32 scale per block."""

import torch
import triton.language as tl

from weighbridge_kernels.blocks import Block
from weighbridge_kernels.fp8 import SCALE_OF_ZEROS, SMALLEST_SCALE, check_limit
from weighbridge_kernels.gpu import errors, floats
from weighbridge_kernels.gpu.elements import decode_e4m3, encode_e4m3, load_floats, store_floats
from weighbridge_kernels.gpu.launch import E4M3, FLOATS, Value, jit, require
from weighbridge_kernels.gpu.tiling import Tiling, block_maxima, locate

_SCALE_OF_ZEROS = tl.constexpr(SCALE_OF_ZEROS)
_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)


def quantize(values: torch.Tensor, scales: torch.Tensor, block: Block) -> torch.Tensor:
    require("values", values, FLOATS)
    tiling = _tiling(values, scales, block)
    codes = torch.empty_like(values, dtype=E4M3)
    tiling.launch(_quantize_kernel, values, scales, codes)
    return codes


def quantize_blocks(
    values: torch.Tensor, block: Block, limit: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Reads the values once, unless a block is too large for a program's registers."""
    require("values", values, FLOATS)
    check_limit(limit)
    tiling = Tiling.of(values.shape, block, whole_blocks=True)
    maxima = floats.amax(values, block) if tiling.pieces > 1 else None
    codes = torch.empty_like(values, dtype=E4M3)
    scales = values.new_empty(tiling.grid, dtype=torch.float32)
    tiling.launch(_quantize_blocks_kernel, values, maxima, float(limit), codes, scales)
    return codes, scales


def quantize_rows(values: torch.Tensor, limit: float) -> tuple[torch.Tensor, torch.Tensor]:
    rows, cols = require("values", values, FLOATS)
    codes, scales = quantize_blocks(values, (1, max(cols, 1)), limit)
    return codes, scales if cols else scales.new_full((rows, 1), SCALE_OF_ZEROS)


def dequantize(
    codes: torch.Tensor, scales: torch.Tensor, block: Block, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    require("codes", codes, [E4M3])
    values = torch.empty_like(codes, dtype=dtype)
    require("dtype", values, FLOATS)
    _tiling(codes, scales, block).launch(_dequantize_kernel, codes, scales, values)
    return values


def row_errors(
    reference: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, block: Block
) -> torch.Tensor:
    require("codes", codes, [E4M3])
    tiling = _tiling(codes, scales, block)
    stored = codes.view(torch.uint8), scales, *tiling.block, tiling.grid[1]
    return errors.error_sums(reference, codes.shape, _decoded, stored)


def _tiling(matrix: torch.Tensor, scales: torch.Tensor, block: Block) -> Tiling:
    tiling = Tiling.of(matrix.shape, block)
    require("scales", scales, [torch.float32], tiling.grid)
    return tiling


@jit
def _quantize_kernel(
    values: Value, scales: Value, codes: Value, geometry: Value, TILE: tl.constexpr
) -> None:
    blocks, exists, offsets, inside = locate(geometry, TILE)
    scale = tl.load(scales + blocks, exists, other=1)
    quotients = tl.div_rn(load_floats(values + offsets, inside), scale)
    tl.store(codes + offsets, encode_e4m3(quotients), inside)


@jit
def _quantize_blocks_kernel(
    values: Value,
    maxima: Value,
    limit: Value,
    codes: Value,
    scales: Value,
    geometry: Value,
    TILE: tl.constexpr,
) -> None:
    blocks, exists, offsets, inside = locate(geometry, TILE)
    tile = load_floats(values + offsets, inside)
    amax = block_maxima(tile, maxima, blocks, exists)
    scale = tl.div_rn(amax, limit)
    scale = tl.where(scale < _SMALLEST_SCALE, _SMALLEST_SCALE, scale)
    scale = tl.where(amax == 0, _SCALE_OF_ZEROS, scale)
    tl.store(scales + blocks, scale, exists)  # Every piece of a block stores the same.
    tl.store(codes + offsets, encode_e4m3(tl.div_rn(tile, scale)), inside)


@jit
def _dequantize_kernel(
    codes: Value, scales: Value, values: Value, geometry: Value, TILE: tl.constexpr
) -> None:
    blocks, exists, offsets, inside = locate(geometry, TILE)
    decoded = decode_e4m3(tl.load(codes + offsets, inside, other=0))
    store_floats(values + offsets, decoded * tl.load(scales + blocks, exists, other=1), inside)


@jit
def _decoded(stored: Value, row: Value, col: Value, offsets: Value, inside: Value) -> Value:
    codes, scales, height, width, across = stored
    scale = tl.load(scales + row // height * across + col // width, inside, other=0)
    return decode_e4m3(tl.load(codes + offsets, inside, other=0)) * scale
