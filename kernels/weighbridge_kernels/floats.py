"""Casts and block maxima of bfloat16, float16 and float32 arrays."""

import numpy as np

from weighbridge_kernels import _native
from weighbridge_kernels.backend import replaceable
from weighbridge_kernels.blocks import Block, grid_shape
from weighbridge_kernels.dtypes import F32, Array, DType, native_view


def cast(values: Array, dtype: DType) -> Array:
    """Round an array of any shape to nearest even. Returns `values` itself if it has `dtype`."""
    if values.dtype == dtype:
        return values
    output = np.empty(values.shape, dtype)
    _native.floats_cast(native_view(values).reshape(1, -1), native_view(output).reshape(1, -1))
    return output


@replaceable
def amax(values: Array, block: Block) -> Array:
    """The largest magnitude in each block, as float32. NaN and infinity propagate."""
    maxima = np.empty(grid_shape(values.shape, block), F32)
    _native.floats_amax(native_view(values), block, maxima)
    return maxima
