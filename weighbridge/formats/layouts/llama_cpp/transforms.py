"""What converters do to a tensor, undone. Families name these in their tables."""

from collections.abc import Callable, Mapping

import numpy as np

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.tensor import plain_encoding
from weighbridge.checkpoint.views import (
    Concatenated,
    PickedRows,
    RowRange,
    Transposed,
    View,
    coarsest_encoding,
)
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.formats.schemes.ggml import move_rows
from weighbridge.storage.storable import storable
from weighbridge_kernels import floats
from weighbridge_kernels.dtypes import BF16, F32, Array, DType

Transform = Callable[[Tensor, Mapping[str, int]], Tensor]
"""Takes a weight or a bias, and the model's sizes."""


def take_rows(tensor: Tensor, shape: tuple[int, ...], first: int) -> Tensor:
    count = int(np.prod(shape[:-1])) if len(shape) > 1 else shape[0]
    return move_rows(tensor, shape, lambda rows: _range(rows, first, count))


def _range(rows: Tensor, first: int, count: int) -> Tensor:
    return RowRange(rows.name, (count, rows.cols), rows, first)


def unpermute(tensor: Tensor, sizes: Mapping[str, int]) -> Tensor:
    """llama.cpp interleaves the two halves of each head, which rotary embeddings pair up."""
    head = sizes["head"]
    if head % 2:
        raise CheckpointError(
            ErrorCode.WRONG_SHAPE,
            f"{tensor.name} has heads of odd size {head}; convert the model again",
        )
    order = np.arange(head).reshape(-1, 2).T.reshape(-1)
    return move_rows(tensor, tensor.shape, lambda rows: PickedRows(rows, head, order))


def swap_halves(tensor: Tensor, sizes: Mapping[str, int]) -> Tensor:
    """From [shift; scale] to diffusers' [scale; shift]."""
    half = tensor.shape[0] // 2

    def swapped(rows: Tensor) -> Tensor:
        return Concatenated(rows.name, [_range(rows, half, half), _range(rows, 0, half)])

    return move_rows(tensor, tensor.shape, swapped)


class _Mapped(View):
    def __init__(self, whole: Tensor, function: Callable[[Array], Array]) -> None:
        super().__init__(whole, whole.shape, F32)
        self.encoding = whole.encoding if whole.encoding.quantized else plain_encoding(F32)
        self._function = function

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        with np.errstate(all="ignore"):
            return self._function(self.whole.read(start, stop, F32))


def subtract_one(tensor: Tensor, sizes: Mapping[str, int]) -> Tensor:
    """Gemma's norms multiply by 1 + w, and llama.cpp stores the sum."""
    return _Mapped(tensor, _minus_one)


@storable
def _minus_one(values: Array) -> Array:
    return values - np.float32(1)


def log_of_negative(tensor: Tensor, sizes: Mapping[str, int]) -> Tensor:
    """Mamba's A is stored as -exp(A_log). A bfloat16 that explains it is taken as the original."""
    return _Mapped(tensor, _log_of_negative)


@storable
def _log_of_negative(values: Array) -> Array:
    exact = np.log(-values.astype(np.float64))
    short = floats.cast(floats.cast(exact.astype(F32), BF16), F32)
    return np.where(np.abs(short - exact) < 2.0**-22, short, exact).astype(F32)


def transpose(tensor: Tensor, sizes: Mapping[str, int]) -> Tensor:
    """GPT-2's Conv1D layers hold [in, out]."""
    return Transposed(tensor) if len(tensor.shape) == 2 else tensor


class JoinedKeysAndValues(Tensor):
    """DeepSeek's kv_b_proj, from keys [heads, rank, nope] and values [heads, value, rank]."""

    def __init__(self, name: str, keys: Tensor, values: Tensor) -> None:
        heads, rank, nope = keys.shape
        self._head_rows = nope + values.shape[1]
        super().__init__(
            name,
            (heads * self._head_rows, rank),
            keys.dtype if keys.dtype == values.dtype else F32,
            coarsest_encoding([keys, values]),
            keys.stored_bytes + values.stored_bytes,
            keys.remote,
        )
        self._parts = keys, values

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        first, last = start // self._head_rows, -(-stop // self._head_rows)
        keys, values = (
            part.read(first * part.shape[1], last * part.shape[1], dtype).reshape(
                last - first, *part.shape[1:]
            )
            for part in self._parts
        )
        rows = np.concatenate([keys.transpose(0, 2, 1), values], axis=1).reshape(-1, self.cols)
        skipped = first * self._head_rows
        return np.ascontiguousarray(rows[start - skipped : stop - skipped])
