"""The codes and scales of a block FP8 source, which the AMX kernels take as they are."""

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.views import Concatenated, RowRange, View, matrices_of
from weighbridge.formats.schemes.fp8 import BLOCK, Fp8Tensor
from weighbridge.writing.stored import non_finite, require_finite
from weighbridge_kernels.blocks import grid_shape
from weighbridge_kernels.dtypes import F32, U8, Array, DType


def has_amx_blocks(weight: Tensor) -> bool:
    return all(_locate(matrix, 0, matrix.rows) for matrix in matrices_of(weight))


def _locate(tensor: Tensor, first: int, rows: int) -> tuple[Fp8Tensor, int] | None:
    """The FP8 weight that holds these rows from the edge of a block on, and where they start."""
    if isinstance(tensor, RowRange):
        return _locate(tensor.whole, tensor.first + first, rows)
    for part in tensor.parts if isinstance(tensor, Concatenated) else ():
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
    """None of them may be NaN."""

    def __init__(self, matrix: Tensor) -> None:
        weight, self.first = _located(matrix)
        super().__init__(weight.codes, matrix.shape)

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        codes = self.whole.read(self.first + start, self.first + stop)
        if (codes.view(U8) & 0x7F).max(initial=0) == 0x7F:
            raise non_finite(self)
        return codes


class KeptScales(View):
    """In float32, whichever dtype stores them."""

    def __init__(self, matrix: Tensor) -> None:
        weight, first = _located(matrix)
        super().__init__(weight.scales, grid_shape(matrix.shape, BLOCK), F32)
        self.first = first // BLOCK[0]

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        scales = self.whole.read(self.first + start, self.first + stop, F32)
        require_finite(self, scales)
        return scales
