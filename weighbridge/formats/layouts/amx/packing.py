"""Writes a weight packed, band by band. A weight is given as its matrices, one for each expert."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

from weighbridge.checkpoint import Band, Tensor
from weighbridge.formats.schemes.fp8 import BLOCK
from weighbridge.formats.schemes.fp8_rounding import Rounding
from weighbridge.storage.storable import storable
from weighbridge.writing.banded import EncodedPart, Form, Pieces, encode_in_bands
from weighbridge.writing.engine import Stream
from weighbridge.writing.stored import StoredTensor, require_finite
from weighbridge_kernels import amx, int8
from weighbridge_kernels.blocks import grid_shape
from weighbridge_kernels.dtypes import E4M3, F32, I8, Array, DType

Shape = tuple[int, ...]
Quantization = Literal["int8", "fp8"]
CODE_DTYPES: dict[Quantization, DType] = {"int8": I8, "fp8": E4M3}


class Slot(NamedTuple):
    name: str
    dtype: DType
    shape: Shape


def scale_slot(name: str, shape: Shape, codes: DType) -> Slot:
    """Where SGLang keeps the scales of a weight. Despite `_inv`, codes are multiplied by them."""
    if codes == E4M3:
        return Slot(f"{name}_scale_inv", F32, (*shape[:-2], *grid_shape(shape[-2:], BLOCK)))
    return Slot(f"{name}_scale", F32, (*shape[:-1], 1))


@storable
def store_packed(
    name: str, shape: Shape, dtype: DType, matrices: Sequence[Tensor]
) -> list[StoredTensor]:
    """For values or codes that need no more than packing."""
    packed_shape, packed_dtype = amx.packed_form(shape, dtype)

    def pack(matrix: Tensor, band: Band) -> Array:
        return amx.pack(matrix.read(*band, dtype))

    def write(stream: Stream) -> None:
        for matrix in matrices:
            for band in matrix.bands(amx.BLOCK_ROWS):
                stream.submit(partial(pack, matrix, band))

    return [StoredTensor(name, packed_dtype, packed_shape, write)]


def store_quantized(
    name: str, shape: Shape, method: Quantization, matrices: Sequence[Tensor]
) -> list[StoredTensor]:
    """Packed codes and plain scales, from one pass."""
    dtype = CODE_DTYPES[method]
    codes = Form(dtype, amx.packed_form(shape, dtype)[0])
    scales = scale_slot(name, shape, dtype)

    def quantize(matrix: Tensor, band: Band) -> tuple[Array, Array]:
        if method == "fp8":
            band_codes, band_scales = Rounding().quantize(matrix, BLOCK, band)
        else:
            band_codes, band_scales = int8.quantize_rows(matrix.read(*band))
            require_finite(matrix, band_scales)
        return amx.pack(band_codes), band_scales

    def encode(index: int) -> list[EncodedPart]:
        return encode_in_bands(
            matrices[index],
            lambda stream: partial(quantize, matrices[index]),
            [codes, Form(F32, scales.shape[-2:])],
            block_rows=BLOCK[0] if method == "fp8" else 1,
            band_rows=amx.BLOCK_ROWS,
            key=f"{name}[{index}]",
        )

    def pieces(part: int, stream: Stream) -> Pieces:
        for index in range(len(matrices)):
            yield from encode(index)[part].pieces(stream)

    return [
        EncodedPart(*codes, partial(pieces, 0)).named(name),
        EncodedPart(F32, scales.shape, partial(pieces, 1)).named(scales.name),
    ]
