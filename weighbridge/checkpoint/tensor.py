"""A tensor of any stored format, as a matrix whose rows can be read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache, lru_cache, partial

import numpy as np

from weighbridge.checkpoint.encoding import PLAIN_TOLERANCE, Encoding
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.findings import Finding
from weighbridge.storage.files import File
from weighbridge.storage.storable import storable
from weighbridge_kernels import errors, floats
from weighbridge_kernels.dtypes import FLOATS, Array, DType

MAX_ROW_ELEMENTS = 1 << 24

# A local band stays in the CPU's cache; a remote one is large enough to be worth a request.
_LOCAL_BAND_ELEMENTS = 1 << 20
_REMOTE_BAND_ELEMENTS = 1 << 21

Band = tuple[int, int]


@lru_cache(maxsize=1024)
def shared_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns one tuple for all equal shapes, as even the largest model has few."""
    return shape


@storable
class Tensor(ABC):
    """The last axis makes a row; all others count rows. Reading is thread-safe.

    `dtype` holds the values exactly: it is float32 for a quantized tensor.
    """

    # A large model has hundreds of thousands of tensors.
    __slots__ = (
        "cols",
        "dtype",
        "encoding",
        "name",
        "remote",
        "row_block",
        "rows",
        "shape",
        "stored_bytes",
    )

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: DType,
        encoding: Encoding,
        stored_bytes: int,
        remote: bool,
    ) -> None:
        self.name = name
        self.shape = shared_shape(shape)
        self.dtype = dtype
        self.encoding = encoding
        self.stored_bytes = stored_bytes
        self.remote = remote
        self.row_block = 1
        """Rows are decoded so many at a time, and a band that cuts a block reads all of it."""

        self.rows = math.prod(shape[:-1])
        self.cols = shape[-1] if shape else 1
        if self.cols > MAX_ROW_ELEMENTS:
            raise CheckpointError(
                ErrorCode.LIMIT_EXCEEDED,
                f"{name} has rows of {self.cols} elements, and the limit is {MAX_ROW_ELEMENTS}; "
                "save flattened parameters in their real shapes",
            )

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @abstractmethod
    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        """Returns the rows as `dtype`, or as any float dtype that holds them exactly."""

    def read(self, start: int = 0, stop: int | None = None, dtype: DType | None = None) -> Array:
        """Returns rows `start` up to `stop`, which may be read-only. Only floats are cast."""
        dtype = self.dtype if dtype is None else dtype
        values = self._read(start, self.rows if stop is None else stop, dtype)
        return values if values.dtype == dtype else floats.cast(values, dtype)

    def row_errors(self, reference: Array, start: int, stop: int) -> Array:
        """Returns sum r^2, sum (r - c)^2 and sum r c of each row. Schemes skip the decoding."""
        return errors.row_errors(reference, self.read(start, stop))

    def decoder(self, start: int, stop: int) -> partial[Array] | None:
        """Returns the kernel call that decodes these rows, if another device can make it too."""
        return None

    def scaled_rows(self, start: int, stop: int) -> tuple[Array, Array] | None:
        """Returns float codes and a scale for each row, if the values are stored as just those."""
        return None

    def column_groups(self) -> Array | None:
        """Returns each column's group, if a row's groups have finely chosen scales of their own."""
        return None

    def fault(self, start: int, stop: int) -> Finding | None:
        """Returns a break of the format's own rules in these rows, which no value would show."""
        return None

    def release(self) -> None:
        """Frees what is held for rows that have not been read. They can still be read."""
        return

    def bands(self, multiple: int = 1, remote: bool = False) -> Iterator[Band]:
        """Yields ranges of rows of a size that streams well, each starting at a `multiple`."""
        if self.cols == 0:
            return
        elements = _REMOTE_BAND_ELEMENTS if remote or self.remote else _LOCAL_BAND_ELEMENTS
        multiple = math.lcm(multiple, self.row_block)
        step = max(1, elements // (self.cols * multiple)) * multiple
        for start in range(0, self.rows, step):
            yield start, min(start + step, self.rows)


@cache
def plain_encoding(dtype: DType) -> Encoding:
    return Encoding(dtype.name, PLAIN_TOLERANCE, quantized=False)


class PlainTensor(Tensor):
    """A plain tensor's little-endian values lie in a file row after row."""

    __slots__ = ("file", "offset")

    def __init__(
        self, name: str, shape: tuple[int, ...], dtype: DType, file: File, offset: int
    ) -> None:
        size = math.prod(shape) * dtype.itemsize
        super().__init__(name, shape, dtype, plain_encoding(dtype), size, file.remote)
        self.file = file
        self.offset = offset

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        row_bytes = self.cols * self.dtype.itemsize
        data = self.file.read_data(self.offset + start * row_bytes, self.offset + stop * row_bytes)
        return np.frombuffer(data, self.dtype).reshape(stop - start, self.cols)
