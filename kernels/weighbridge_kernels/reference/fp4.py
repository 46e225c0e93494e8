"""Reference for `weighbridge_kernels.fp4`."""

import numpy as np

from weighbridge_kernels.dtypes import E4M3, F32, U8, Array, DType
from weighbridge_kernels.fp4 import MXFP4_BLOCK, MXFP4_FACTORS, NVFP4_BLOCK
from weighbridge_kernels.reference import errors, floats, fp8

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], F32)
_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_SEARCHED_OFFSETS = (0, -2, -1, 1, 2, 3, 4, 5, 6)


def encode(values: Array) -> Array:
    """The nearest E2M1 code, one a byte; a tie goes to the even code."""
    a = np.fmin(np.abs(values), 6)
    above = [a > 0.25, a >= 0.75, a > 1.25, a >= 1.75, a > 2.5, a >= 3.5, a > 5]
    codes: Array = np.sum(above, axis=0) + 8 * (values < 0)
    return codes.astype(U8)


@np.errstate(all="ignore")
def quantize_nvfp4(values: Array, global_scale: float, search: bool) -> tuple[Array, Array]:
    blocks, unit = _blocks(values, NVFP4_BLOCK), np.float32(global_scale)
    amax = np.abs(blocks).max(axis=-1)
    exact = amax / (6 * unit)
    chosen = fp8.encode(np.where(exact == 0, 1, np.maximum(exact, 2.0**-9))).view(U8)
    if search:
        tried = np.stack([np.clip(chosen.astype(int) + n, 1, 0x7E) for n in _SEARCHED_OFFSETS])
        losses = np.stack([_squared_error(blocks, codes.astype(U8), unit) for codes in tried])
        chosen = np.take_along_axis(tried, losses.argmin(axis=0)[None], axis=0)[0]
    scales = np.where(np.isfinite(amax), chosen, 0x7F).astype(U8).view(E4M3)
    return _packed(blocks, scales.astype(F32) * unit), scales


@np.errstate(all="ignore")
def quantize_mxfp4(values: Array) -> tuple[Array, Array]:
    blocks = _blocks(values, MXFP4_BLOCK)
    amax = np.abs(blocks).max(axis=-1)
    mantissa, exponent = np.frexp(np.maximum(amax, 2.0**-127))
    power = exponent - 1 + (2 * mantissa >= 1.75) - 2
    scales = np.where(np.isfinite(amax), np.maximum(power + 127, 0), 255).astype(U8)
    return _packed(blocks, MXFP4_FACTORS[0, scales]), scales


@np.errstate(all="ignore")
def dequantize(
    codes: Array, scales: Array, factors: Array, block: int, dtype: DType = F32
) -> Array:
    nibbles = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), 2 * codes.shape[1])
    return floats.cast(_VALUES[nibbles] * factors[0, scales.view(U8)].repeat(block, axis=1), dtype)


def row_errors(reference: Array, codes: Array, scales: Array, factors: Array, block: int) -> Array:
    return errors.row_errors(reference, dequantize(codes, scales, factors, block))


def _blocks(values: Array, block: int) -> Array:
    return values.astype(F32).reshape(len(values), values.shape[1] // block, block)


def _packed(blocks: Array, divisors: Array) -> Array:
    rows, count, block = blocks.shape
    codes = encode(blocks / divisors[..., None]).reshape(rows, count * block)
    packed: Array = codes[:, 0::2] | codes[:, 1::2] << 4
    return packed


def _squared_error(blocks: Array, scale_codes: Array, unit: np.float32) -> Array:
    scales = scale_codes.view(E4M3).astype(F32)
    quotients = np.abs(blocks) * (1 / (scales * unit))[..., None]
    squares = np.square(quotients - _VALUES[encode(quotients)])
    # Added from left to right, as the order decides between near ties.
    loss: Array = squares.cumsum(axis=-1)[..., -1] * (scales * scales)
    return loss
