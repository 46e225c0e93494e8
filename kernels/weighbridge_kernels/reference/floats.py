"""Reference for `weighbridge_kernels.floats`."""

import numpy as np

from weighbridge_kernels.blocks import Block, grid_shape
from weighbridge_kernels.dtypes import F32, Array, DType


@np.errstate(all="ignore")
def cast(values: Array, dtype: DType) -> Array:
    return values.astype(F32).astype(dtype)


@np.errstate(all="ignore")
def amax(values: Array, block: Block) -> Array:
    height, width = block
    magnitudes = np.abs(values.astype(F32))
    maxima = np.empty(grid_shape(values.shape, block), F32)
    for down, across in np.ndindex(maxima.shape):
        top, left = down * height, across * width
        maxima[down, across] = magnitudes[top : top + height, left : left + width].max()
    return maxima
