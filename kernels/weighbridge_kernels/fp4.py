"""FP4 E2M1 codes, two a byte, with a one-byte scale for each block of a row."""

import numpy as np

from weighbridge_kernels import _native
from weighbridge_kernels.backend import replaceable
from weighbridge_kernels.blocks import grid_shape
from weighbridge_kernels.dtypes import E4M3, E8M0, F32, U8, Array, DType, native_view
from weighbridge_kernels.fp8 import E4M3_MAX

E2M1_MAX = 6.0
NVFP4_BLOCK = 16
MXFP4_BLOCK = 32
NVFP4_MAX = E2M1_MAX * E4M3_MAX

# Times the smallest block scale, 2^-9, this is still a normal float32.
SMALLEST_GLOBAL_SCALE = 2.0**-117

_EVERY_BYTE = np.arange(256, dtype=U8).reshape(1, 256)
_E4M3_VALUES = _EVERY_BYTE.view(E4M3).astype(F32)
MXFP4_FACTORS: Array = _EVERY_BYTE.view(E8M0).astype(F32)


def global_scale_for(amax: float) -> float:
    """NVFP4's scale of a whole tensor: amax / 2688 in float32, and 1 for a tensor of zeros."""
    if amax == 0:
        return 1.0
    return max(float(np.float32(amax) / np.float32(NVFP4_MAX)), SMALLEST_GLOBAL_SCALE)


@np.errstate(all="ignore")
def nvfp4_factors(global_scale: float, inverted: bool = False) -> Array:
    """What each scale byte multiplies its codes by. An inverted global scale divides."""
    apply = np.divide if inverted else np.multiply
    factors: Array = apply(_E4M3_VALUES, np.float32(global_scale))
    return factors


@replaceable
def quantize_nvfp4(values: Array, global_scale: float, search: bool) -> tuple[Array, Array]:
    """Codes [rows, cols / 2] and E4M3 scales [rows, cols / 16], by ModelOpt's recipe.

    With `search`, a block takes whichever of nine scale codes leaves the least squared error.
    A block that holds NaN or infinity gets a NaN scale.
    """
    check_global_scale(global_scale)
    codes, scales = _outputs(values, NVFP4_BLOCK)
    _native.fp4_quantize_nvfp4(native_view(values), global_scale, search, codes, scales)
    return codes, scales.view(E4M3)


@replaceable
def quantize_mxfp4(values: Array) -> tuple[Array, Array]:
    """Codes [rows, cols / 2] and E8M0 scales [rows, cols / 32] as uint8, by compressed-tensors'
    recipe. A block that holds NaN or infinity gets the scale 255, which is NaN."""
    codes, scales = _outputs(values, MXFP4_BLOCK)
    _native.fp4_quantize_mxfp4(native_view(values), codes, scales)
    return codes, scales


@replaceable
def dequantize(
    codes: Array, scales: Array, factors: Array, block: int, dtype: DType = F32
) -> Array:
    """code * factors[scale byte] in float32, rounded to `dtype`."""
    values = np.empty((*codes.shape[:-1], codes.shape[-1] * 2), dtype)
    _native.fp4_dequantize(codes, scales.view(U8), factors, block, native_view(values))
    return values


@replaceable
def row_errors(reference: Array, codes: Array, scales: Array, factors: Array, block: int) -> Array:
    """`errors.row_errors` against the dequantized float32 values, which are never stored."""
    sums = np.empty((*reference.shape[:1], 3), np.float64)
    _native.fp4_row_errors(native_view(reference), codes, scales.view(U8), factors, block, sums)
    return sums


def check_global_scale(global_scale: float) -> None:
    if not SMALLEST_GLOBAL_SCALE <= global_scale < np.inf:
        raise ValueError(f"global_scale: expected finite and at least 2^-117, found {global_scale}")


def _outputs(values: Array, block: int) -> tuple[Array, Array]:
    codes, scales = (np.empty(grid_shape(values.shape, (1, size)), U8) for size in (2, block))
    return codes, scales
