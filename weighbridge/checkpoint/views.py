"""Tensors made of other tensors' rows. Nothing is read until rows are asked for."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from weighbridge.checkpoint.encoding import Encoding
from weighbridge.checkpoint.tensor import Tensor
from weighbridge.contract.findings import Finding
from weighbridge.storage.storable import storable
from weighbridge_kernels.dtypes import Array, DType


class View(Tensor):
    """A view has the encoding of `whole`, a share of its stored bytes, and by default its name."""

    def __init__(
        self,
        whole: Tensor,
        shape: tuple[int, ...],
        dtype: DType | None = None,
        name: str | None = None,
    ) -> None:
        size = whole.stored_bytes * math.prod(shape) // max(whole.rows * whole.cols, 1)
        dtype = whole.dtype if dtype is None else dtype
        super().__init__(name or whole.name, shape, dtype, whole.encoding, size, whole.remote)
        self.whole = whole

    def release(self) -> None:
        self.whole.release()


class RowRange(View):
    """This view has the rows from `first` on, under a new name and shape."""

    def __init__(
        self, name: str, shape: tuple[int, ...], whole: Tensor, first: int = 0, row_block: int = 1
    ) -> None:
        super().__init__(whole, shape, name=name)
        if self.cols != whole.cols or first + self.rows > whole.rows:
            raise ValueError(f"{shape} from row {first} is no part of {whole.name} {whole.shape}")
        self.first, self.row_block = first, row_block

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        return self.whole.read(self.first + start, self.first + stop, dtype)

    def row_errors(self, reference: Array, start: int, stop: int) -> Array:
        return self.whole.row_errors(reference, self.first + start, self.first + stop)

    def decoder(self, start: int, stop: int) -> partial[Array] | None:
        return self.whole.decoder(self.first + start, self.first + stop)

    def scaled_rows(self, start: int, stop: int) -> tuple[Array, Array] | None:
        return self.whole.scaled_rows(self.first + start, self.first + stop)

    def column_groups(self) -> Array | None:
        return self.whole.column_groups()

    def fault(self, start: int, stop: int) -> Finding | None:
        return self.whole.fault(self.first + start, self.first + stop)


@storable
class HeldMatrix:
    """A matrix that can only be read whole is held until each of its rows has been asked for."""

    def __init__(self, rows: int) -> None:
        self._rows, self._lock = rows, threading.Lock()
        self._held: tuple[Array, Array] | None = None

    def take(self, start: int, stop: int, read_whole: Callable[[], Array]) -> Array:
        """Returns the whole matrix, and counts these rows as read."""
        with self._lock:
            matrix, is_unread = self._held or (read_whole(), np.ones(self._rows, bool))
            is_unread[start:stop] = False
            self._held = (matrix, is_unread) if is_unread.any() else None
        return matrix

    def release(self) -> None:
        self._held = None


class Transposed(View):
    def __init__(self, whole: Tensor) -> None:
        super().__init__(whole, (whole.cols, whole.rows))
        self._held = HeldMatrix(self.rows)

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        matrix = self._held.take(start, stop, self.whole.read)
        # Gathered first, so that the transpose itself stays in the cache.
        return np.ascontiguousarray(np.ascontiguousarray(matrix[:, start:stop]).T)

    def release(self) -> None:
        self._held.release()
        super().release()


def transposed(matrix: Tensor) -> Tensor:
    return matrix.whole if isinstance(matrix, Transposed) else Transposed(matrix)


def _renamed(name: str, matrix: Tensor) -> Tensor:
    if isinstance(matrix, Transposed):  # So it can still be turned back for nothing.
        return Transposed(_renamed(name, matrix.whole))
    return RowRange(name, matrix.shape, matrix)


def some_rows(name: str, matrix: Tensor, first: int, count: int) -> Tensor:
    """Rows that are one part of a concatenation are taken from that, so that its codes show."""
    start = 0
    for part in matrix.parts if isinstance(matrix, Concatenated) else ():
        if (start, part.rows) == (first, count):
            return RowRange(name, part.shape, part)
        start += part.rows
    return RowRange(name, (count, matrix.cols), matrix, first)


def matrices_of(tensor: Tensor) -> list[Tensor]:
    """Returns a matrix for each expert of a 3-D tensor, and any other tensor as it is."""
    if len(tensor.shape) != 3:
        return [tensor]
    whole = tensor.whole if isinstance(tensor, RowRange) else tensor
    parts = whole.parts if isinstance(whole, Concatenated) else ()
    # A stack that was made of its matrices gives those back, so that their codes can be reached.
    if [part.shape for part in parts] == [tensor.shape[1:]] * tensor.shape[0]:
        return [part if part.name == tensor.name else _renamed(tensor.name, part) for part in parts]
    count, rows, cols = tensor.shape
    return [RowRange(tensor.name, (rows, cols), tensor, index * rows) for index in range(count)]


class Concatenated(Tensor):
    """This tensor has the rows of several others, one after another."""

    def __init__(self, name: str, parts: Sequence[Tensor]) -> None:
        dtypes = {part.dtype for part in parts}
        super().__init__(
            name,
            (sum(part.rows for part in parts), parts[0].cols),
            dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32),
            coarsest_encoding(parts),
            sum(part.stored_bytes for part in parts),
            any(part.remote for part in parts),
        )
        self.parts = parts

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        pieces = []
        for part in self.parts:
            if start < part.rows and stop > 0:
                pieces.append(part.read(max(start, 0), min(stop, part.rows), dtype))
            start, stop = start - part.rows, stop - part.rows
        if len(pieces) == 1:
            return pieces[0]
        return np.concatenate(pieces) if pieces else np.empty((0, self.cols), dtype)

    def release(self) -> None:
        for part in self.parts:
            part.release()


def stacked(name: str, shape: tuple[int, ...], parts: Sequence[Tensor]) -> Tensor:
    """Returns the rows of all parts, in any shape that holds them."""
    return RowRange(name, shape, parts[0] if len(parts) == 1 else Concatenated(name, parts))


def coarsest_encoding(tensors: Sequence[Tensor]) -> Encoding:
    return min((t.encoding for t in tensors), key=lambda kind: kind.tolerance.min_sqnr_db.warn)


class Reshaped(View):
    """This view has the same elements in the same order, under a new name and shape."""

    def __init__(self, name: str, shape: tuple[int, ...], whole: Tensor) -> None:
        super().__init__(whole, shape, name=name)
        if self.rows * self.cols != whole.rows * whole.cols:
            raise ValueError(f"{whole.name} {whole.shape} cannot take the shape {shape}")

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        begin, end, cols = start * self.cols, stop * self.cols, max(self.whole.cols, 1)
        elements = self.whole.read(begin // cols, -(-end // cols), dtype).reshape(-1)
        return elements[begin % cols :][: end - begin].reshape(stop - start, self.cols)


class PickedRows(View):
    """From each run of `group` rows, this view has those that `picked` lists, in its order."""

    def __init__(self, whole: Tensor, group: int, picked: Array) -> None:
        super().__init__(whole, (whole.rows // group * len(picked), whole.cols))
        self.group = group
        self.picked = picked

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        if start == stop:
            return np.empty((0, self.cols), dtype)
        groups, places = np.divmod(np.arange(start, stop), len(self.picked))
        rows = groups * self.group + self.picked[places]
        first = int(rows.min())
        values: Array = self.whole.read(first, int(rows.max()) + 1, dtype)[rows - first]
        return values


class ColumnRange(View):
    """This view has the columns from `first` on, under a new name and shape."""

    def __init__(self, name: str, shape: tuple[int, ...], whole: Tensor, first: int = 0) -> None:
        super().__init__(whole, shape, name=name)
        self.first = first

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        rows = self.whole.read(start, stop, dtype)
        return np.ascontiguousarray(rows[:, self.first : self.first + self.cols])
