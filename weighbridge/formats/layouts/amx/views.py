"""These views cut and join tensors as tensor parallelism does, and check what they read."""

from collections.abc import Sequence

import numpy as np

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.views import View
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.writing.stored import read_finite
from weighbridge_kernels.dtypes import Array, DType

Size = tuple[int, int]


class Finite(View):
    """This view casts to `dtype`, and names its own tensor if it meets NaN, Inf or an overflow."""

    def __init__(self, whole: Tensor, dtype: DType) -> None:
        super().__init__(whole, whole.shape, dtype)

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        return read_finite(self.whole, (start, stop), self.dtype)


class Window(View):
    """This view is a rectangle of a matrix. Where it reaches over the edge, it holds zeros."""

    def __init__(self, whole: Tensor, origin: Size, size: Size) -> None:
        super().__init__(whole, size)
        self.top, self.left = origin

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        first, last = (min(self.top + row, self.whole.rows) for row in (start, stop))
        if first == last:
            return np.zeros((stop - start, self.cols), dtype)
        values = self.whole.read(first, last, dtype)[:, self.left : self.left + self.cols]
        if values.shape == (stop - start, self.cols):
            return np.ascontiguousarray(values)
        padded = np.zeros((stop - start, self.cols), dtype)
        padded[: values.shape[0], : values.shape[1]] = values
        return padded


class SideBySide(View):
    """This view has the columns of several matrices, one after another."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        super().__init__(parts[0], (parts[0].rows, sum(part.cols for part in parts)))
        self.parts = parts

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        pieces = [part.read(start, stop, dtype) for part in self.parts]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)


class CheckedCopies(View):
    """This view reads the first copy, which the others must equal in their own dtypes."""

    def __init__(self, copies: Sequence[Tensor], problem: str) -> None:
        super().__init__(copies[0], copies[0].shape)
        self.copies = copies[1:]
        self.problem = problem

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        for copy in self.copies:
            expected = self.whole.read(start, stop, copy.dtype)
            if copy.read(start, stop).tobytes() != expected.tobytes():
                raise CheckpointError(ErrorCode.INCONSISTENT_CHECKPOINT, self.problem)
        return self.whole.read(start, stop, dtype)
