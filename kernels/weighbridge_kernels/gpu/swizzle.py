"""The 128 x 4 tiling of block scales."""

import torch
import triton.language as tl

from weighbridge_kernels.gpu.launch import E4M3, Value, jit, launch, require
from weighbridge_kernels.swizzle import TILE_COLS, TILE_ROWS, padded_shape


def swizzle(scales: torch.Tensor) -> torch.Tensor:
    rows, cols = require("scales", scales, [torch.uint8, E4M3, torch.float8_e8m0fnu])
    tiled = scales.new_empty(padded_shape(rows, cols))
    programs, across = tiled.numel() // (TILE_ROWS * TILE_COLS), tiled.shape[1] // TILE_COLS
    launch(_swizzle_kernel, programs, scales, tiled, rows, cols, across)
    return tiled


@jit
def _swizzle_kernel(scales: Value, tiled: Value, rows: Value, cols: Value, across: Value) -> None:
    tile, place = tl.program_id(0).to(tl.int64), tl.arange(0, 512)
    row = tile // across * 128 + place // 4 % 4 * 32 + place // 16
    col = tile % across * 4 + place % 4
    linear = tl.load(scales + row * cols + col, (row < rows) & (col < cols), other=0)
    tl.store(tiled + tile * 512 + place, linear)
