"""Views that show packed integers as a matrix with one code in each element, and their packing."""

import numpy as np

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.views import View
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge_kernels.dtypes import I8, U8, Array, DType

WORD: DType = np.dtype(np.int32)


def width_for(bits: int) -> int:
    """Returns the narrowest width of code that the kernels take, and that holds these bits."""
    return 4 if bits <= 4 else 8


def words_for(count: int, bits: int, word: DType = WORD) -> int:
    return -(-count * bits // (8 * word.itemsize))


class Codes(View):
    """Codes are read unsigned, and moved so that the middle of their range is that of `width`."""

    def __init__(self, whole: Tensor, shape: tuple[int, int], bits: int) -> None:
        super().__init__(whole, shape, U8)
        self.stored_bytes = whole.stored_bytes
        self.bits, self.width = bits, width_for(bits)

    @property
    def middle(self) -> int:
        """This code stands for zero in a symmetric weight."""
        return 1 << (self.width - 1)

    @property
    def offset(self) -> int:
        """This is added to a stored code to move it."""
        return self.middle - (1 << (self.bits - 1))

    def packed(self, start: int, stop: int, may_be_signed: bool = False) -> Array:
        """Returns the rows as the kernels take them, which may end in padding."""
        codes = self.read(start, stop)
        return pack_across(codes) if self.width == 4 else codes

    def _fields(self, words: Array, places: Array) -> Array:
        """Returns a row for each place, in the stream of bits that runs down each column."""
        size = 8 * words.itemsize
        words = words.view(f"u{words.itemsize}")
        rows, offsets = np.divmod(places * self.bits, size)
        shifts = offsets.astype(words.dtype)[:, None]
        fields = words[rows] >> shifts
        if size % self.bits:  # Some fields end in the next word.
            fields |= words[np.minimum(rows + 1, len(words) - 1)] << 1 << (size - 1 - shifts)
        codes: Array = (fields.astype(U8) & (2**self.bits - 1)) + self.offset
        return codes


class PackedAcross(Codes):
    """Each row of words holds one row of codes, the first in the lowest bits."""

    def packed(self, start: int, stop: int, may_be_signed: bool = False) -> Array:
        if self.bits != self.width:
            return super().packed(start, stop)
        return self.whole.read(start, stop).view(U8)

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        columns = np.ascontiguousarray(self.whole.read(start, stop).view(U8).T)
        return np.ascontiguousarray(self._fields(columns, np.arange(self.cols)).T)


class PackedDown(Codes):
    """Each column of words holds one column of codes.

    Of each run of rows as long as `order`, row n stands at the place `order[n]`.
    """

    def __init__(
        self, whole: Tensor, shape: tuple[int, int], bits: int, order: tuple[int, ...] = (0,)
    ) -> None:
        super().__init__(whole, shape, bits)
        self.order = order

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        size = 8 * self.whole.dtype.itemsize
        first = start - start % size  # Whatever the bits, such a row starts a word.
        end = words_for(stop, self.bits, self.whole.dtype)
        runs, within = np.divmod(np.arange(start, stop) - first, len(self.order))
        places = runs * len(self.order) + np.array(self.order)[within]
        return self._fields(self.whole.read(first * self.bits // size, end), places)


class SignedBytes(Codes):
    """Each code is an int8 of its own."""

    def packed(self, start: int, stop: int, may_be_signed: bool = False) -> Array:
        if may_be_signed and self.bits == 8:
            return self.whole.read(start, stop)
        return super().packed(start, stop)

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        codes, limit = self.whole.read(start, stop), 2 ** (self.bits - 1)
        if codes.size and not -limit <= int(codes.min()) <= int(codes.max()) < limit:
            raise CheckpointError(
                ErrorCode.INCONSISTENT_CHECKPOINT,
                f"{self.name} holds codes of more than the {self.bits} bits that its config "
                "gives; correct `quantization_config`, or export it again",
                self.name,
            )
        return codes.view(U8) + np.uint8(self.middle)


def pack_across(codes: Array) -> Array:
    """Returns codes of 4 bits two to a byte, the even column in the low half."""
    even = np.pad(codes, ((0, 0), (0, 1))) if codes.shape[1] % 2 else codes
    pairs = np.ascontiguousarray(even).view(np.uint16)
    packed: Array = (pairs | pairs >> 4).astype(U8)
    return packed


def as_words(codes: Array) -> Array:
    """Returns rows of bytes as rows of whole words."""
    padding = -codes.shape[1] % WORD.itemsize
    return (np.pad(codes, ((0, 0), (0, padding))) if padding else codes).view(WORD)


def pack_down(codes: Array, bits: int) -> Array:
    """Returns the words that `PackedDown` reads."""
    columns = np.ascontiguousarray(codes.T)
    return np.ascontiguousarray(as_words(pack_across(columns) if bits == 4 else columns).T)


def as_signed(codes: Array) -> Array:
    return codes if codes.dtype == I8 else (codes ^ np.uint8(128)).view(I8)
