"""The 128 x 4 tiling in which Blackwell's matrix units read block scales."""

from typing import Any, TypeVar

import numpy as np

from weighbridge_kernels.backend import replaceable
from weighbridge_kernels.dtypes import Array

TILE_ROWS, TILE_COLS = 128, 4

# A NumPy array or a torch tensor: both have `reshape` and `swapaxes`.
Scales = TypeVar("Scales", bound=Any)


def padded_shape(rows: int, cols: int) -> tuple[int, int]:
    """Of a matrix of scales, in whole tiles."""
    return -(-rows // TILE_ROWS) * TILE_ROWS, -(-cols // TILE_COLS) * TILE_COLS


def tile(padded: Scales) -> Scales:
    """Swizzles a matrix of whole tiles. The shape stays, but only the flat order has meaning.

    Within a tile of 512 bytes, (r, c) lies at r % 32 * 16 + r // 32 * 4 + c.
    """
    rows, cols = padded.shape
    split = padded.reshape(rows // TILE_ROWS, 4, 32, cols // TILE_COLS, TILE_COLS)
    tiled: Scales = split.swapaxes(1, 3).reshape(rows, cols)
    return tiled


def untile(tiled: Scales) -> Scales:
    rows, cols = tiled.shape
    split = tiled.reshape(rows // TILE_ROWS, cols // TILE_COLS, 32, 4, TILE_COLS)
    padded: Scales = split.swapaxes(1, 3).reshape(rows, cols)
    return padded


@replaceable
def swizzle(scales: Array) -> Array:
    """Pads a matrix of scales with zeros, and tiles it."""
    padded = np.zeros(padded_shape(*scales.shape), scales.dtype)
    padded[: scales.shape[0], : scales.shape[1]] = scales
    return tile(padded)
