"""Finds the integer codes under a source's weight, and copies them into other groups unchanged."""

import numpy as np

from weighbridge.checkpoint import Band, Tensor
from weighbridge.checkpoint.views import RowRange, View
from weighbridge.formats.schemes.ggml import GgmlTensor
from weighbridge.formats.schemes.integers.codes import Codes
from weighbridge.formats.schemes.integers.tensor import IntegerTensor, table_rows
from weighbridge_kernels.dtypes import F16, U8, Array, DType

# A Q4_0 block is a float16 scale, and 16 bytes whose low halves come before their high halves.
_Q4_0_CODES, _Q4_0_BYTES = 32, 18


def integers_in(weight: Tensor) -> IntegerTensor | None:
    """Returns a weight with the same values, if they are integers under scales."""
    if isinstance(weight, IntegerTensor):
        return weight
    if isinstance(weight, GgmlTensor) and weight.type.name == "Q4_0":
        codes = _Q4Codes(weight.blocks, (weight.rows, weight.cols), 4)
        scales = _Q4Scales(weight.blocks, (weight.rows, weight.cols // _Q4_0_CODES), F16)
        return IntegerTensor(weight.name, weight.encoding, _Q4_0_CODES, codes, scales, None, None)
    if isinstance(weight, RowRange) and (whole := integers_in(weight.whole)):
        return _some_rows(whole, weight)
    return None


def repack(weight: IntegerTensor, band: Band, group_size: int) -> tuple[Array, Array, Array]:
    """Returns codes, scales and zeros, in groups that lie within the weight's own."""
    groups = np.arange(0, weight.cols, group_size) // weight.group_size
    scales = table_rows(weight.scales, *band).take(groups, axis=1)
    if weight.zeros:
        zeros = table_rows(weight.zeros, *band).take(groups, axis=1)
    else:
        zeros = np.full(scales.shape, weight.codes.middle, U8)
    codes = weight.codes.packed(*band)[:, : weight.cols * weight.codes.width // 8]
    return np.ascontiguousarray(codes), scales, zeros


def _some_rows(whole: IntegerTensor, rows: RowRange) -> IntegerTensor:
    def cut(table: Tensor) -> Tensor:
        if table.rows == 1:
            return table
        return RowRange(table.name, (rows.rows, table.cols), table, rows.first)

    codes = _CodeRows(cut(whole.codes), (rows.rows, rows.cols), whole.codes.width)
    scales, zeros = cut(whole.scales), whole.zeros and cut(whole.zeros)
    return IntegerTensor(
        rows.name, whole.encoding, whole.group_size, codes, scales, zeros, whole.groups
    )


class _CodeRows(Codes):
    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        return self.whole.read(start, stop)


class _Q4Codes(Codes):
    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        pairs = self.whole.read(start, stop).reshape(-1, _Q4_0_BYTES)[:, 2:]
        return np.concatenate([pairs & 15, pairs >> 4], axis=1).reshape(stop - start, self.cols)


class _Q4Scales(View):
    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        halves = self.whole.read(start, stop).view(F16)
        return np.ascontiguousarray(halves[:, :: _Q4_0_BYTES // 2])
