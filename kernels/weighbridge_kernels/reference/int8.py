import numpy as np

from weighbridge_kernels.dtypes import F32, I8, Array, DType
from weighbridge_kernels.fp8 import scales_for
from weighbridge_kernels.int8 import INT8_MAX


def quantize_rows(values: Array) -> tuple[Array, Array]:
    values = values.astype(F32)
    scales = scales_for(np.abs(values).max(axis=1, keepdims=True, initial=0), INT8_MAX, F32)
    return np.rint(values / scales).astype(I8), scales


def dequantize(codes: Array, scales: Array, dtype: DType = F32) -> Array:
    values: Array = codes.astype(F32) * scales
    return values.astype(dtype)
