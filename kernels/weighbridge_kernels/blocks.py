"""How a matrix is cut into blocks that each have one scale."""

from typing import TypeAlias

Block: TypeAlias = tuple[int, int]
"""Rows and columns of one block. It may be larger than the matrix."""


def grid_shape(shape: tuple[int, ...], block: Block) -> tuple[int, int]:
    """Blocks down and across a matrix, counting the partial ones on its edges."""
    if len(shape) != 2:
        raise ValueError(f"expected 2 dimensions, found shape {shape}")
    if min(block) < 1:
        raise ValueError(f"block: sizes must be positive, found {block}")
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])
