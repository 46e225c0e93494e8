"""Symmetric int8 with one float32 scale per row: a value is about code * scale."""

import numpy as np

from weighbridge_kernels import _native
from weighbridge_kernels.dtypes import F32, I8, Array, DType, native_view

INT8_MAX = 127.0


def quantize_rows(values: Array) -> tuple[Array, Array]:
    """Codes within +-127, rounded to nearest even, and scales [rows, 1].

    A row that holds NaN or infinity gets such a scale, and its codes mean nothing.
    """
    codes = np.empty(values.shape, I8)
    scales = np.empty((*values.shape[:1], 1), F32)
    _native.int8_quantize_rows(native_view(values), codes, scales)
    return codes, scales


def dequantize(codes: Array, scales: Array, dtype: DType = F32) -> Array:
    """Multiply in float32, then round to `dtype`."""
    values = np.empty(codes.shape, dtype)
    _native.int8_dequantize(codes, native_view(scales), native_view(values))
    return values
