"""Decoders for ggml's block types, with the bits of its C code. Their reference is `gguf`."""

from functools import cache

import numpy as np

from weighbridge_kernels import _native, fp8
from weighbridge_kernels.dtypes import E4M3, F32, Array, DType, native_view


def dequantize(
    blocks: Array, type_name: str, dtype: DType, row_scales: Array | None = None
) -> Array:
    """Rows of little-endian blocks, as uint8, to rows of `dtype`.

    Values are decoded in float32, multiplied by their row's float32 scale (`[rows, 1]`), and
    rounded once.
    """
    scales = np.ones((len(blocks), 1), F32) if row_scales is None else row_scales
    if type_name == "F8_E4M3":
        return fp8.dequantize(blocks.view(E4M3), scales, (1, max(blocks.shape[-1], 1)), dtype)
    elements, size = _native.ggml_block_size(type_name)
    values = np.empty((len(blocks), blocks.shape[-1] // size * elements), dtype)
    _native.ggml_dequantize(type_name, blocks, _grid(type_name), scales, native_view(values))
    return values


@cache
def _grid(type_name: str) -> Array:
    if not type_name.startswith(("IQ1_", "IQ2_", "IQ3_")):
        return np.empty((1, 0), np.int8)
    import gguf  # It is slow to import, and only these types need its tables.

    codec = getattr(gguf.quants, type_name)
    codec.init_grid()
    return np.asarray(codec.grid, np.int8).reshape(1, -1)
