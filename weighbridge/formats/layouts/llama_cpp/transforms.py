"""Undoes what converters do to a tensor. Families name these functions in their rules."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.tensor import plain_encoding
from weighbridge.checkpoint.views import Concatenated, PickedRows, RowRange, Transposed, View
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.formats.schemes.ggml import GgmlTensor, move_rows, reshape
from weighbridge.storage.storable import storable
from weighbridge_kernels import floats
from weighbridge_kernels.dtypes import BF16, F32, Array, DType

Transform = Callable[[Tensor, Mapping[str, int]], Tensor]
"""A transform takes a weight or a bias, and the model's sizes."""


def take_rows(tensor: Tensor, shape: tuple[int, ...], first: int) -> Tensor:
    """`shape` is that of a matrix or of a vector."""
    return move_rows(tensor, shape, lambda rows: _range(rows, first, shape[0]))


def split_rows(tensor: Tensor, counts: Mapping[str, int]) -> dict[str, Tensor]:
    """Cuts a fused weight or bias into layers that have so many rows each."""
    layers, first = {}, 0
    for name, count in counts.items():
        layers[name] = take_rows(tensor, (count, *tensor.shape[1:]), first)
        first += count
    return layers


def _range(rows: Tensor, first: int, count: int) -> Tensor:
    return RowRange(rows.name, (count, rows.cols), rows, first)


def reorder_rows(tensor: Tensor, runs: Sequence[tuple[int, int]]) -> Tensor:
    """Each run has its first stored row, and its length."""

    def reordered(rows: Tensor) -> Tensor:
        return Concatenated(rows.name, [_range(rows, *run) for run in runs])

    return move_rows(tensor, tensor.shape, reordered)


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
    """Turns [shift; scale] into diffusers' [scale; shift]."""
    half = tensor.shape[0] // 2
    return reorder_rows(tensor, [(half, half), (0, half)])


def flatten(tensor: Tensor, sizes: Mapping[str, int]) -> Tensor:
    return reshape(tensor, (tensor.rows * tensor.cols,))


class PickedColumns(View):
    """This view has the columns that `picked` lists, in its order."""

    def __init__(self, whole: Tensor, picked: Array) -> None:
        super().__init__(whole, (*whole.shape[:-1], len(picked)))
        self.picked = picked

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        return self.whole.read(start, stop, dtype).take(self.picked, axis=1)


class Alternating(View):
    """This view has a row of `whole`, then one of `other`, and so on."""

    def __init__(self, whole: Tensor, other: Tensor) -> None:
        dtype = whole.dtype if whole.dtype == other.dtype else F32
        super().__init__(whole, (2 * whole.rows, whole.cols), dtype)
        self.other = other

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        halves = [each.read(start // 2, -(-stop // 2), dtype) for each in (self.whole, self.other)]
        return np.stack(halves, axis=1).reshape(-1, self.cols)[start % 2 :][: stop - start]


def alternate(first: Tensor, second: Tensor, shape: tuple[int, ...], run: int) -> Tensor:
    """Returns `run` values of the first, then as many of the second, and so on."""
    one, other = (reshape(t, (t.rows * t.cols // run, run)) for t in (first, second))
    if isinstance(one, GgmlTensor) and isinstance(other, GgmlTensor) and one.type == other.type:
        return GgmlTensor(first.name, shape, one.type, Alternating(one.blocks, other.blocks))
    return reshape(Alternating(one, other), shape)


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
