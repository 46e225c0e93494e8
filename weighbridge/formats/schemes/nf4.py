"""NF4 and its kin: 4-bit places in a table of values, with a scale for each block of them."""

from typing import NamedTuple

import numpy as np

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.encoding import Encoding, Limits, Tolerance
from weighbridge.checkpoint.tensor import PlainTensor
from weighbridge.checkpoint.views import Reshaped, View
from weighbridge.formats.schemes.scheme import WrongPartError
from weighbridge.storage.storable import storable
from weighbridge_kernels.dtypes import F32, U8, Array, DType

_NF4 = Tolerance(
    min_sqnr_db=Limits(18, 16),
    min_row_sqnr_db=Limits(12, 9),
    max_gain_error=Limits(0.02, 0.04),
    max_kl_mean=Limits(0.35, 0.7),
    max_perplexity_ratio=Limits(1.4, 2),
    min_top1_agreement=Limits(0.68, None),
    min_cosine=Limits(0.88, 0.75),
)
_FP4 = Tolerance(
    min_sqnr_db=Limits(16, 14),
    min_row_sqnr_db=Limits(11, 8),
    max_gain_error=Limits(0.03, 0.05),
    max_kl_mean=Limits(0.5, 1),
    max_perplexity_ratio=Limits(1.6, 2.4),
    min_top1_agreement=Limits(0.6, None),
    min_cosine=Limits(0.85, 0.7),
)
ENCODINGS = {"nf4": Encoding("nf4", _NF4), "fp4": Encoding("bitsandbytes-fp4", _FP4)}


@storable
class Blocks(NamedTuple):
    """These are values in one long run. Each is `table[code]` times the scale of its block."""

    codes: Tensor
    """This has one column. Whatever its dtype, its bytes are the codes."""
    bits: int
    table: Tensor
    scales: Tensor
    """This has one column."""
    size: int

    def require(self, count: int) -> None:
        """Raises `WrongPartError` unless the parts hold so many values."""
        if self.codes.rows * self.codes.dtype.itemsize != (size := -(-count * self.bits // 8)):
            raise WrongPartError(self.codes, f"{size} bytes, for {count} values")
        if not self.table.is_float or self.table.shape != (2**self.bits,):
            raise WrongPartError(self.table, f"{2**self.bits} floats")
        if not self.scales.is_float or self.scales.rows != (blocks := -(-count // self.size)):
            raise WrongPartError(self.scales, f"{blocks} floats, for blocks of {self.size}")

    def read(self, start: int, stop: int) -> Array:
        per_row = self.codes.dtype.itemsize * 8 // self.bits
        codes = self.codes.read(start // per_row, -(-stop // per_row)).view(U8).ravel()
        table = self.table.read(dtype=F32)[0]
        if self.bits == 4:  # A byte's first value is in its high half.
            table = np.stack([np.repeat(table, 16), np.tile(table, 16)], axis=1)
        values: Array = table.take(codes, axis=0).ravel()[start % per_row :][: stop - start]
        scales = self.scales.read(start // self.size, -(-stop // self.size), F32).ravel()
        edges = np.arange(start // self.size, -(-stop // self.size) + 1) * self.size
        with np.errstate(all="ignore"):  # The checks report a scale that is not finite.
            values *= np.repeat(scales, np.diff(edges.clip(start, stop)))
        return values


class NestedScales(View):
    """These scales are quantized in their turn, around their mean, `offset`."""

    def __init__(self, blocks: Blocks, offset: Tensor) -> None:
        super().__init__(blocks.codes, (blocks.codes.rows, 1), F32)
        self.stored_bytes += blocks.scales.stored_bytes + blocks.table.stored_bytes
        self.blocks, self.offset = blocks, offset

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        scales: Array = self.blocks.read(start, stop)[:, None] + self.offset.read()
        return scales


class TableTensor(Tensor):
    def __init__(
        self, name: str, shape: tuple[int, ...], encoding: Encoding, blocks: Blocks
    ) -> None:
        size = sum(part.stored_bytes for part in (blocks.codes, blocks.table, blocks.scales))
        super().__init__(name, shape, F32, encoding, size, blocks.codes.remote)
        blocks.require(self.rows * self.cols)
        self.blocks = blocks

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        return self.blocks.read(start * self.cols, stop * self.cols).reshape(-1, self.cols)

    def column_groups(self) -> Array | None:
        # Nesting alone puts some small scales of a sound weight a quarter off.
        if isinstance(self.blocks.scales, NestedScales) or self.cols % self.blocks.size:
            return None
        return np.arange(self.cols) // self.blocks.size


def as_column(part: Tensor) -> Tensor:
    """Returns a tensor's elements one in each row, so that a few can be read without the rest."""
    shape = part.rows * part.cols, 1
    if isinstance(part, PlainTensor):
        return PlainTensor(part.name, shape, part.dtype, part.file, part.offset)
    return Reshaped(part.name, shape, part)
