"""Block maxima."""

import torch
import triton.language as tl

from weighbridge_kernels.blocks import Block
from weighbridge_kernels.gpu.elements import load_floats
from weighbridge_kernels.gpu.launch import FLOATS, Value, jit, require
from weighbridge_kernels.gpu.tiling import Tiling, amax_bits, locate


def amax(values: torch.Tensor, block: Block) -> torch.Tensor:
    require("values", values, FLOATS)
    tiling = Tiling.of(values.shape, block, whole_blocks=True)
    maxima = values.new_zeros(tiling.grid, dtype=torch.int32)
    tiling.launch(_amax_kernel, values, maxima)
    return maxima.view(torch.float32)


@jit
def _amax_kernel(values: Value, maxima: Value, geometry: Value, TILE: tl.constexpr) -> None:
    blocks, exists, offsets, inside = locate(geometry, TILE)
    largest = amax_bits(load_floats(values + offsets, inside))
    tl.atomic_max(maxima + blocks, largest, exists, sem="relaxed")
