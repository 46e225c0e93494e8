"""Deals a matrix of blocks out to programs.

A program's tile is [blocks, rows, columns]: several small blocks, or one piece of a large one. So
it needs one scale for each index of the first axis, whatever the blocks' shape.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from weighbridge_kernels.blocks import Block, grid_shape
from weighbridge_kernels.gpu.elements import MAGNITUDE
from weighbridge_kernels.gpu.launch import Value, ceil_div, jit, launch, power_of_two_for

_TILE_ELEMENTS = 1 << 12
_WIDEST_PIECE = 1 << 10
# As float32 this takes half of a multiprocessor's registers.
_LARGEST_TILE = 1 << 15


@dataclass(frozen=True)
class Tiling:
    shape: tuple[int, int]
    block: Block
    """No larger than the matrix."""

    tile: tuple[int, int, int]

    @classmethod
    def of(cls, shape: torch.Size, block: Block, whole_blocks: bool = False) -> "Tiling":
        """With `whole_blocks`, a block is cut into pieces only if no tile could hold it."""
        grid_shape(shape, block)
        rows, cols = shape
        block = max(1, min(block[0], rows)), max(1, min(block[1], cols))
        height, width = map(power_of_two_for, block)
        if not whole_blocks or height * width > _LARGEST_TILE:
            elements = 4 * _TILE_ELEMENTS if whole_blocks else _TILE_ELEMENTS
            width = min(width, _WIDEST_PIECE if rows > 1 else elements)
            height = min(height, elements // width)
        return cls((rows, cols), block, (max(1, _TILE_ELEMENTS // (height * width)), height, width))

    @property
    def grid(self) -> tuple[int, int]:
        return grid_shape(self.shape, self.block)

    @property
    def pieces(self) -> int:
        """Of one block."""
        return ceil_div(self.block[0], self.tile[1]) * ceil_div(self.block[1], self.tile[2])

    def launch(self, kernel: Any, *arguments: Any, **constants: Any) -> None:
        """The kernel's next parameters are `geometry` and `TILE`, which it hands to `locate`."""
        (down, across), (blocks, height, width) = self.grid, self.tile
        geometry = (*self.shape, *self.block, across, self.pieces, ceil_div(self.block[1], width))
        programs = ceil_div(down * across, blocks) * self.pieces
        warps = max(4, blocks * height * width // 2048)
        launch(kernel, programs, *arguments, geometry, TILE=self.tile, num_warps=warps, **constants)


@jit
def locate(geometry: Value, TILE: tl.constexpr) -> Value:
    """This program's blocks [blocks, 1, 1] and its elements, each as 64-bit offsets and a mask."""
    rows, cols, height, width, across, pieces, pieces_across = geometry
    program = tl.program_id(0)
    piece = program % pieces
    blocks = (program // pieces).to(tl.int64) * TILE[0] + tl.arange(0, TILE[0])[:, None, None]
    down = (piece // pieces_across).to(tl.int64) * TILE[1] + tl.arange(0, TILE[1])[None, :, None]
    along = (piece % pieces_across).to(tl.int64) * TILE[2] + tl.arange(0, TILE[2])[None, None, :]
    top, left = blocks // across * height, blocks % across * width
    inside = (down < tl.minimum(height, rows - top)) & (along < width) & (left + along < cols)
    return blocks, top < rows, (top + down) * cols + left + along, inside


@jit
def amax_bits(values: Value) -> Value:
    """Of each block of a tile. As integers, so that NaN wins."""
    magnitudes = values.to(tl.int32, bitcast=True) & MAGNITUDE
    return tl.max(tl.max(magnitudes, 2, keep_dims=True), 1, keep_dims=True)


@jit
def block_maxima(tile: Value, maxima: Value, blocks: Value, exists: Value) -> Value:
    """From the tile if it holds whole blocks, or else from the `maxima` of an earlier pass."""
    if maxima is None:
        amax = amax_bits(tile).to(tl.float32, bitcast=True)
    else:
        amax = tl.load(maxima + blocks, exists, other=0)
    return amax
