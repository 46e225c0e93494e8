"""Writes a weight packed, band by band. A weight is given as its matrices, one for each expert."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from weighbridge.checkpoint import Band, Tensor
from weighbridge.checkpoint.views import Concatenated, RowRange, View, matrices_of, stacked
from weighbridge.formats.schemes.fp8 import BLOCK, Fp8Tensor
from weighbridge.formats.schemes.fp8_rounding import Rounding
from weighbridge.storage.storable import storable
from weighbridge.writing.banded import EncodedPart, Form, Pieces, encode_in_bands
from weighbridge.writing.engine import Stream
from weighbridge.writing.stored import StoredTensor, non_finite, require_finite, store_plain
from weighbridge_kernels import amx, int8
from weighbridge_kernels.blocks import grid_shape
from weighbridge_kernels.dtypes import E4M3, F32, I8, U8, Array, DType

Shape = tuple[int, ...]
Treatment = Literal["floats", "int8", "fp8", "kept"]
"""A weight is packed as floats, quantized, or packed with the FP8 codes that it has."""

CODE_DTYPES: dict[Treatment, DType] = {"int8": I8, "fp8": E4M3, "kept": E4M3}


def scales_of(name: str, shape: Shape, codes: DType) -> tuple[str, Shape]:
    """Returns the name and shape of a weight's scales. Despite `_inv`, they multiply the codes."""
    if codes == E4M3:
        return f"{name}_scale_inv", (*shape[:-2], *grid_shape(shape[-2:], BLOCK))
    return f"{name}_scale", (*shape[:-1], 1)


@storable
def store_packed(
    name: str, shape: Shape, dtype: DType, matrices: Sequence[Tensor]
) -> list[StoredTensor]:
    packed_shape, packed_dtype = amx.packed_form(shape, dtype)

    def pack(matrix: Tensor, band: Band) -> Array:
        return amx.pack(matrix.read(*band, dtype))

    def write(stream: Stream) -> None:
        for matrix in matrices:
            for band in matrix.bands(amx.BLOCK_ROWS):
                stream.submit(partial(pack, matrix, band))

    return [StoredTensor(name, packed_dtype, packed_shape, write)]


def store_quantized(
    name: str, shape: Shape, method: Literal["int8", "fp8"], matrices: Sequence[Tensor]
) -> list[StoredTensor]:
    """Returns packed codes and plain scales, which are made in one pass."""
    dtype = CODE_DTYPES[method]
    codes = Form(dtype, amx.packed_form(shape, dtype)[0])
    scales_name, scales_shape = scales_of(name, shape, dtype)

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
            [codes, Form(F32, scales_shape[-2:])],
            block_rows=BLOCK[0] if method == "fp8" else 1,
            band_rows=amx.BLOCK_ROWS,
            key=f"{name}[{index}]",
        )

    def pieces(part: int, stream: Stream) -> Pieces:
        for index in range(len(matrices)):
            yield from encode(index)[part].pieces(stream)

    return [
        EncodedPart(*codes, partial(pieces, 0)).named(name),
        EncodedPart(F32, scales_shape, partial(pieces, 1)).named(scales_name),
    ]


def store_kept(
    name: str, shape: Shape, codes: Sequence[Tensor], scales: Sequence[Tensor]
) -> list[StoredTensor]:
    joined = stacked(*scales_of(name, shape, E4M3), scales)
    return store_packed(name, shape, E4M3, codes) + store_plain(joined, F32)


def has_amx_blocks(weight: Tensor) -> bool:
    """Returns whether the kernels take the weight's FP8 codes and scales as they are."""
    return all(_locate(matrix, 0, matrix.rows) for matrix in matrices_of(weight))


def _locate(tensor: Tensor, first: int, rows: int) -> tuple[Fp8Tensor, int] | None:
    """Returns the FP8 weight that holds these rows, and where they start, if a block does too."""
    if isinstance(tensor, RowRange):
        return _locate(tensor.whole, tensor.first + first, rows)
    if isinstance(tensor, Concatenated):
        for part in tensor.parts:
            if first < part.rows:
                return _locate(part, first, rows)
            first -= part.rows
    if not isinstance(tensor, Fp8Tensor) or tensor.block != BLOCK:
        return None
    return (tensor, first) if first % BLOCK[0] == 0 and first + rows <= tensor.rows else None


def _located(matrix: Tensor) -> tuple[Fp8Tensor, int]:
    if found := _locate(matrix, 0, matrix.rows):
        return found
    raise TypeError(f"{matrix.name} has no FP8 blocks")


class KeptCodes(View):
    """This view has the FP8 codes of a matrix, and refuses NaN."""

    def __init__(self, matrix: Tensor) -> None:
        weight, self.first = _located(matrix)
        super().__init__(weight.codes, matrix.shape)

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        codes = self.whole.read(self.first + start, self.first + stop)
        if (codes.view(U8) & 0x7F).max(initial=0) == 0x7F:
            raise non_finite(self)
        return codes


class KeptScales(View):
    """This view has the block scales of a matrix, as float32."""

    def __init__(self, matrix: Tensor) -> None:
        weight, first = _located(matrix)
        super().__init__(weight.scales, grid_shape(matrix.shape, BLOCK), F32)
        self.first = first // BLOCK[0]

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        scales = self.whole.read(self.first + start, self.first + stop, F32)
        require_finite(self, scales)
        return scales
