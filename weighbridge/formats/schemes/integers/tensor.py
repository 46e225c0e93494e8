"""A weight of integer codes, each of which stands for (code - zero) * scale."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.encoding import Encoding
from weighbridge.checkpoint.views import View
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.formats.schemes.integers.codes import Codes
from weighbridge.storage.storable import storable
from weighbridge_kernels import integers
from weighbridge_kernels.dtypes import F32, Array, DType


class IntegerTensor(Tensor):
    """Scales and zeros have a column for each group, and one row, or one for each of the codes'.

    Groups follow one another along a row, unless `groups` gives each column's own.
    """

    def __init__(
        self,
        name: str,
        encoding: Encoding,
        group_size: int,
        codes: Codes,
        scales: Tensor,
        zeros: Tensor | None,
        groups: Tensor | None,
    ) -> None:
        size = sum(part.stored_bytes for part in (codes, scales, zeros, groups) if part)
        super().__init__(name, codes.shape, F32, encoding, size, codes.remote)
        self.group_size, self.groups = group_size, groups
        self.codes, self.scales, self.zeros = codes, scales, zeros

    def release(self) -> None:
        for part in filter(None, (self.codes, self.scales, self.zeros)):
            part.release()

    def column_groups(self) -> Array:
        if self.groups is None:
            return in_order(self.cols, self.group_size)
        groups: Array = self.groups.read()[0]
        if (groups == -1).all():  # compressed-tensors writes this where it has not reordered.
            return in_order(self.cols, self.group_size)
        if groups.min() < 0 or groups.max() >= self.scales.cols:
            raise CheckpointError(
                ErrorCode.INCONSISTENT_CHECKPOINT,
                f"{self.groups.name} names a group that is not among the {self.scales.cols} that "
                "have scales; export it again",
                self.name,
            )
        return groups

    def _operands(self, start: int, stop: int) -> tuple[Array, Array, Array | None, int, int]:
        codes = self.codes.packed(start, stop, may_be_signed=self.zeros is None)
        zeros = table_rows(self.zeros, start, stop) if self.zeros else None
        scales = table_rows(self.scales, start, stop, F32)
        return codes, scales, zeros, self.codes.width, self.group_size

    def decoder(self, start: int, stop: int) -> partial[Array] | None:
        if self.groups:
            return None
        return partial(integers.dequantize, *self._operands(start, stop), self.cols)

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        if decoder := self.decoder(start, stop):
            return decoder(dtype)
        groups, values = self.column_groups(), self.codes.read(start, stop).astype(F32)
        if self.zeros:
            values -= table_rows(self.zeros, start, stop).take(groups, axis=1)
        else:
            values -= self.codes.middle
        with np.errstate(all="ignore"):  # The checks report a scale that is not finite.
            values *= table_rows(self.scales, start, stop, F32).take(groups, axis=1)
        return values

    def row_errors(self, reference: Array, start: int, stop: int) -> Array:
        if self.groups:
            return super().row_errors(reference, start, stop)
        return integers.row_errors(reference, *self._operands(start, stop))


def table_rows(table: Tensor, start: int, stop: int, dtype: DType | None = None) -> Array:
    """Returns these rows of scales or zeros. A table of one row has it for all of them."""
    if table.rows == 1:
        return np.repeat(table.read(dtype=dtype), stop - start, axis=0)
    return table.read(start, stop, dtype)


@storable
def in_order(columns: int, group_size: int) -> Array:
    return np.arange(columns) // group_size


class Guarded(View):
    """These scales can be read only while another part holds what the config says of it.

    That part is compared when they are first read, so that planning reads headers alone.
    """

    def __init__(
        self, scales: Tensor, part: Tensor, expected: object | Callable[[], Array], problem: str
    ) -> None:
        super().__init__(scales, scales.shape)
        self.stored_bytes += part.stored_bytes
        self.part, self.expected, self.problem = part, expected, problem

    @cached_property
    def is_as_expected(self) -> bool:
        expected = self.expected() if callable(self.expected) else self.expected
        return bool((self.part.read() == expected).all())

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        if not self.is_as_expected:
            message = f"{self.part.name} {self.problem}, or else export it again"
            raise CheckpointError(ErrorCode.INCONSISTENT_CHECKPOINT, message, self.part.name)
        return self.whole.read(start, stop, dtype)
