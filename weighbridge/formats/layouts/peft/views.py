"""The weights of a merged model. They are added up in float32, and left unrounded."""

import threading
from collections.abc import Sequence

import numpy as np

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.tensor import plain_encoding
from weighbridge.checkpoint.views import HeldMatrix, View
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge_kernels import products
from weighbridge_kernels.dtypes import F32, Array, DType


def _finite(factor: Tensor, start: int, stop: int) -> Array:
    values = factor.read(start, stop, F32)
    if not np.isfinite(values).all():
        raise CheckpointError(
            ErrorCode.NON_FINITE_WEIGHT,
            f"adapter: {factor.name} holds NaN or Inf; its training diverged, so take an earlier "
            "checkpoint of it",
        )
    return values


class _Changed(View):
    """This is a weight that the adapter's `parts` change."""

    def __init__(self, whole: Tensor, *parts: Tensor) -> None:
        super().__init__(whole, whole.shape, F32)
        if not whole.encoding.quantized:
            self.encoding = plain_encoding(F32)
        self.remote = any(each.remote for each in (whole, *parts))


class Merged(_Changed):
    """This is `whole + scale * left @ right`."""

    def __init__(self, whole: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
        super().__init__(whole, left, right)
        self.left, self.right, self.scale = left, right, scale
        self._packed: products.Packed | None = None

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        if (right := self._packed) is None:
            right = products.Packed.empty(self.cols, self.right.rows, F32)
            right.fill(
                0,
                np.ascontiguousarray(_finite(self.right, 0, self.right.rows).T)
                * F32.type(self.scale),
            )
        # It is kept between bands, but not for the life of a checkpoint.
        self._packed = right if stop < self.rows else None
        values = np.empty((stop - start, self.cols), F32)
        if stop > start:
            # Unlike BLAS, this gives a row the same bits in any band.
            products.multiply(_finite(self.left, start, stop), right, values)
            values += self.whole.read(start, stop, F32)
        return values

    def release(self) -> None:
        self._packed = None
        for each in (self.whole, self.left, self.right):
            each.release()


class WithRowLengths(_Changed):
    """DoRA gives each row a length of its own."""

    def __init__(self, whole: Tensor, lengths: Tensor) -> None:
        super().__init__(whole, lengths)
        self.lengths = lengths

    @np.errstate(all="ignore")
    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        values = self.whole.read(start, stop, F32)
        wanted = self.lengths.read(dtype=F32).reshape(-1)[start:stop]
        found = np.sqrt(np.square(values, dtype=np.float64).sum(axis=1))
        scaled: Array = values * (wanted / found).astype(F32)[:, None]
        return scaled


class WithColumnLengths(_Changed):
    """In an embedding, DoRA gives each column a length. Finding theirs takes a pass of its own."""

    def __init__(self, whole: Tensor, lengths: Tensor) -> None:
        super().__init__(whole, lengths)
        self.lengths, self._lock = lengths, threading.Lock()
        self._factors: Array | None = None

    @np.errstate(all="ignore")
    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        with self._lock:
            if self._factors is None:
                bands = (self.whole.read(*band, F32) for band in self.whole.bands(remote=True))
                squares = sum(np.square(rows, dtype=np.float64).sum(axis=0) for rows in bands)
                wanted = self.lengths.read(dtype=F32).reshape(-1)
                self._factors = (wanted / np.sqrt(squares)).astype(F32)
        scaled: Array = self.whole.read(start, stop, F32) * self._factors
        return scaled


class Added(_Changed):
    """This is `whole + scale * other`."""

    def __init__(self, whole: Tensor, other: Tensor, scale: float) -> None:
        super().__init__(whole, other)
        self.other, self.scale = other, scale

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        added = self.other.read(start, stop, F32) * F32.type(self.scale)
        values: Array = self.whole.read(start, stop, F32) + added
        return values


class WithRows(_Changed):
    """The rows at `places` are those of `new`."""

    def __init__(self, whole: Tensor, new: Tensor, places: Sequence[int]) -> None:
        super().__init__(whole, new)
        self.new, self.places = new, np.array(places)

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        values = self.whole.read(start, stop, F32)
        if (inside := (self.places >= start) & (self.places < stop)).any():
            values = values.copy()
            values[self.places[inside] - start] = self.new.read(dtype=F32)[inside]
        return values


class ByExpert(View):
    """PEFT stores the experts' B as [out, rank, experts]. This is [experts * out, rank]."""

    def __init__(self, whole: Tensor, experts: int) -> None:
        super().__init__(whole, (experts * whole.rows, whole.cols // experts))
        self._held = HeldMatrix(self.rows)

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        return self._held.take(start, stop, self._regrouped)[start:stop]

    def _regrouped(self) -> Array:
        stored = self.whole.read().reshape(self.whole.rows, self.cols, -1)
        return np.ascontiguousarray(stored.transpose(2, 0, 1)).reshape(self.shape)

    def release(self) -> None:
        self._held.release()
