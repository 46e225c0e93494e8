"""The weight layout of SGLang's AMX kernels, made on any CPU.

docs/reference/amx.md gives the bytes.

A weight is [out, in] or [experts, out, in]. uint8 is MXFP4: two codes a byte, low nibble first.
"""

import numpy as np

from weighbridge_kernels import _native
from weighbridge_kernels.dtypes import BF16, E4M3, E8M0, F16, F32, I8, U8, Array, DType

WEIGHT_DTYPES = (BF16, F16, E4M3, I8, U8)

BLOCK_ROWS = 32
TILE_ROWS = 16
TILE_COLS = 32
COMPENSATION_BYTES = 4

Shape = tuple[int, ...]


def obstacle(shape: Shape, dtype: DType) -> str | None:
    """Why the AMX kernels cannot take such a weight as tiles, if they cannot."""
    if len(shape) not in (2, 3):
        return f"it has {len(shape)} dimensions, not 2 or 3"
    rows, cols = shape[-2], shape[-1] * (2 if dtype == U8 else 1)
    multiple = BLOCK_ROWS if dtype in (I8, U8) else TILE_ROWS
    if rows % multiple:
        return f"its {rows} output channels are no multiple of {multiple}"
    if cols % TILE_COLS:
        return f"its {cols} input channels are no multiple of {TILE_COLS}"
    return None


def is_small(shape: Shape) -> bool:
    """Whether `pack` makes a float32 transpose of such a weight, in place of tiles."""
    return len(shape) == 2 and shape[0] < TILE_ROWS


def packed_form(shape: Shape, dtype: DType) -> tuple[Shape, DType]:
    """The shape and dtype that `pack` gives. It raises what `pack` would."""
    if dtype not in WEIGHT_DTYPES:
        expected = ", ".join(known.name for known in WEIGHT_DTYPES)
        raise TypeError(f"weight: expected one of {expected}, found {dtype}")
    if is_small(shape):
        return shape[::-1], F32
    if reason := obstacle(shape, dtype):
        raise ValueError(f"a weight of shape {shape} has no packed form: {reason}")
    return (*shape[:-1], shape[-1] + (COMPENSATION_BYTES if dtype == I8 else 0)), dtype


def unpacked_shape(shape: Shape, dtype: DType) -> Shape:
    """The shape that `unpack` gives. It raises what `unpack` would for a wrong shape or dtype."""
    if dtype == F32 and is_small(shape[::-1]):
        return shape[::-1]
    plain = (*shape[:-1], shape[-1] - COMPENSATION_BYTES) if dtype == I8 and shape else shape
    if packed_form(plain, dtype) != (shape, dtype):
        raise ValueError(f"packed: no weight packs to {dtype} {shape}")
    return plain


def pack(weight: Array) -> Array:
    """The bytes of SGLang's `convert_weight_packed`."""
    shape, dtype = packed_form(weight.shape, weight.dtype)
    packed = np.empty(shape, dtype)
    if dtype == F32:
        _transpose_small(weight.astype(F32), packed.reshape(weight.shape), packs=True)
    else:
        _rearrange(weight, packed, packs=True)
    return packed


def unpack(packed: Array) -> Array:
    """The inverse of `pack`. A small weight stays float32. A wrong compensation raises."""
    weight = np.empty(unpacked_shape(packed.shape, packed.dtype), packed.dtype)
    if packed.dtype == F32:
        _transpose_small(packed.reshape(weight.shape), weight, packs=False)
    else:
        _rearrange(packed, weight, packs=False)
    return weight


def check_scales(shape: Shape, dtype: DType) -> None:
    if dtype not in (U8, E8M0):
        raise TypeError(f"scales: expected uint8 or float8_e8m0fnu, found {dtype}")
    if len(shape) not in (2, 3) or shape[-2] % BLOCK_ROWS:
        raise ValueError(f"scales: expected [..., a multiple of 32, groups], found {shape}")


def pack_scales(scales: Array) -> Array:
    """The bytes of SGLang's `convert_scale_packed`, for MXFP4's E8M0 scales."""
    return _rearrange_scales(scales, packs=True)


def unpack_scales(packed: Array) -> Array:
    return _rearrange_scales(packed, packs=False)


def _rearrange_scales(source: Array, packs: bool) -> Array:
    check_scales(source.shape, source.dtype)
    target = np.empty(source.shape, source.dtype)
    for matrix, result in zip(_matrices(source), _matrices(target), strict=True):
        _native.amx_units(matrix, 1, packs, result)
    return target


def _transpose_small(source: Array, target: Array, packs: bool) -> None:
    """Fewer rows than a block make one short block, whose units are single floats."""
    _native.amx_units(_matrices(source)[0], F32.itemsize, packs, _matrices(target)[0])


def _rearrange(source: Array, target: Array, packs: bool) -> None:
    for matrix, result in zip(_matrices(source), _matrices(target), strict=True):
        if source.dtype == U8:
            _native.amx_nibbles(matrix, packs, result)
        elif source.dtype != I8:
            _native.amx_units(matrix, 2 * source.itemsize, packs, result)
        elif not _native.amx_int8(matrix, packs, result):
            raise ValueError("packed: a row's compensation is not 128 times the sum of its codes")


def _matrices(array: Array) -> Array:
    """As bytes, [experts, rows, bytes]."""
    as_bytes = np.ascontiguousarray(array).view(U8)
    return as_bytes if as_bytes.ndim == 3 else as_bytes[np.newaxis]
