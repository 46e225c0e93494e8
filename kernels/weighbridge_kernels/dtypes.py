"""The element types that kernels take, and how their arrays cross into native code."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BF16: DType = np.dtype(ml_dtypes.bfloat16)
F16: DType = np.dtype(np.float16)
F32: DType = np.dtype(np.float32)
E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
I8: DType = np.dtype(np.int8)
U8: DType = np.dtype(np.uint8)
FLOATS = (BF16, F16, F32)

# NumPy cannot export ml_dtypes' types, so their bits travel as integers.
_CARRIERS: dict[DType, DType] = {
    BF16: np.dtype(np.uint16),
    F16: F16,
    F32: F32,
    E4M3: np.dtype(np.uint8),
}


def native_view(array: Array) -> Array:
    """The same memory, typed as the bindings expect. Plain integers would be misread, so raise."""
    if array.dtype not in _CARRIERS:
        expected = ", ".join(dtype.name for dtype in _CARRIERS)
        raise TypeError(f"expected an array of one of {expected}, found {array.dtype}")
    if not array.flags.c_contiguous:
        raise TypeError(f"expected a C-contiguous array, found strides {array.strides}")
    return array.view(_CARRIERS[array.dtype])
