"""Reference for `weighbridge_kernels.fp8`."""

import numpy as np

from weighbridge_kernels.blocks import Block
from weighbridge_kernels.dtypes import E4M3, F32, Array, DType
from weighbridge_kernels.fp8 import E4M3_MAX, scales_for
from weighbridge_kernels.reference import errors, floats

_NAN_CODE = 0x7F
_SIGN_BIT = 0x80
_MANTISSA_BITS = 3
_LOWEST_EXPONENT = -6


def encode(values: Array) -> Array:
    """The nearest E4M3 code to each clamped float32 value; a tie goes to the even code."""
    magnitude = np.fmin(np.abs(values), E4M3_MAX)
    # Subnormals are spaced like the values of the lowest exponent.
    exponent = np.frexp(np.maximum(magnitude, 2.0**_LOWEST_EXPONENT))[1] - 1
    steps = np.rint(magnitude / 2.0 ** (exponent - _MANTISSA_BITS)).astype(int)
    codes = ((exponent - _LOWEST_EXPONENT) << _MANTISSA_BITS) + steps
    codes |= np.signbit(values) * _SIGN_BIT
    return np.where(np.isnan(values), _NAN_CODE, codes).astype(np.uint8).view(E4M3)


@np.errstate(all="ignore")
def quantize(values: Array, scales: Array, block: Block) -> Array:
    return encode(values.astype(F32) / _scale_of_each_element(scales, block, values.shape))


@np.errstate(all="ignore")
def quantize_rows(values: Array, limit: float) -> tuple[Array, Array]:
    amax = np.abs(values.astype(F32)).max(axis=1, keepdims=True, initial=0)
    scales = scales_for(amax, limit, F32)
    return encode(values.astype(F32) / scales), scales


@np.errstate(all="ignore")
def dequantize(codes: Array, scales: Array, block: Block, dtype: DType = F32) -> Array:
    values = codes.astype(F32) * _scale_of_each_element(scales, block, codes.shape)
    return floats.cast(values, dtype)


def row_errors(reference: Array, codes: Array, scales: Array, block: Block) -> Array:
    return errors.row_errors(reference, dequantize(codes, scales, block))


def _scale_of_each_element(scales: Array, block: Block, shape: tuple[int, ...]) -> Array:
    return scales[np.ix_(np.arange(shape[0]) // block[0], np.arange(shape[1]) // block[1])]
