"""A tensor as a target will store it, and the plainest way to make one: copy or cast."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVarTuple

import numpy as np

from weighbridge.checkpoint import Band, Checkpoint, Tensor
from weighbridge.checkpoint.config import model_dtype
from weighbridge.checkpoint.tensor import shared_shape
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.job import Action
from weighbridge.storage.storable import storable
from weighbridge.writing.blueprint import Fate
from weighbridge.writing.engine import Segment, Stream
from weighbridge_kernels import floats
from weighbridge_kernels.dtypes import Array, DType

_MASK = re.compile(r".*(mask|masked_bias|attn\.bias|attention\.bias)")

Arguments = TypeVarTuple("Arguments")


class StoredTensor(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int, ...]
    write: Callable[[Stream], None]


@storable
@dataclass(slots=True)
class PlannedTensor:
    """This stands for a stored tensor in a plan, and makes it again when it is to be written.

    A stored tensor is made of closures, which cannot be stored and take ten times the memory.
    """

    name: str
    dtype: DType
    shape: tuple[int, ...]
    make: Callable[[], Sequence[StoredTensor]]
    place: int
    """This is its index among the tensors that `make` returns."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def segment(self) -> Segment:
        return Segment(self.name, self.size, self._write)

    def _write(self, stream: Stream) -> None:
        last = stream.memory(_LastMade)
        if last.make is not self.make:
            last.make, last.tensors = self.make, self.make()
        last.tensors[self.place].write(stream)


class _LastMade:
    make: object = None
    tensors: Sequence[StoredTensor] = ()


def plan_tensors(
    store: Callable[[*Arguments], Sequence[StoredTensor]], *arguments: *Arguments
) -> list[PlannedTensor]:
    """Plans the tensors that `store` returns. It and its arguments must be storable."""
    make: Callable[..., Sequence[StoredTensor]] = partial(store, *arguments)
    return [
        PlannedTensor(name, dtype, shared_shape(shape), make, place)
        for place, (name, dtype, shape, _) in enumerate(make())
    ]


def plain_dtype(tensor: Tensor, checkpoint: Checkpoint, as_stored: bool = False) -> DType:
    """Returns the dtype in which a tensor is kept when it is not to be quantized."""
    if tensor.encoding.quantized:
        return model_dtype(checkpoint)
    return tensor.dtype if as_stored else checkpoint.original_dtypes.get(tensor.name, tensor.dtype)


def fate(tensor: Tensor, action: Action, reason: str) -> Fate:
    return Fate(tensor.name, tensor.shape, action, reason)


def plain_fate(tensor: Tensor, dtype: DType, reason: str) -> Fate:
    if tensor.encoding.quantized:
        return fate(tensor, Action.DECODE, reason)
    return fate(tensor, Action.COPY if dtype == tensor.dtype else Action.CAST, reason)


def non_finite(tensor: Tensor) -> CheckpointError:
    return CheckpointError(
        ErrorCode.NON_FINITE_WEIGHT,
        f"{tensor.name} holds NaN or Inf; the source is broken, so export it again",
    )


def require_finite(tensor: Tensor, magnitudes: Array) -> None:
    """Checks maxima or scales, into which the kernels carry any NaN or Inf of the weights."""
    if not np.isfinite(magnitudes).all():
        raise non_finite(tensor)


def largest(values: Array) -> float:
    """Returns the largest magnitude, or NaN if there is one."""
    return float(floats.amax(values.reshape(1, -1), (1, max(values.size, 1))).max(initial=0))


def is_sound(tensor: Tensor, rows: Array) -> bool:
    """Nothing may be NaN, and only masks and lone bounds may be infinite."""
    if not tensor.is_float or math.isfinite(peak := largest(rows)):
        return True
    return not math.isnan(peak) and bool(not tensor.shape or _MASK.fullmatch(tensor.name))


def read_finite(tensor: Tensor, band: Band, dtype: DType) -> Array:
    values = tensor.read(*band, dtype)
    if is_sound(tensor, values):
        return values
    if not math.isfinite(peak := largest(tensor.read(*band))):
        raise non_finite(tensor)
    raise CheckpointError(
        ErrorCode.OVERFLOW,
        f"{tensor.name} holds {peak:.6g}, too large for {dtype}; use a wider dtype",
    )


@storable
def store_plain(tensor: Tensor, dtype: DType) -> list[StoredTensor]:
    def write(stream: Stream) -> None:
        for band in tensor.bands():
            stream.submit(partial(read_finite, tensor, band, dtype))

    return [StoredTensor(tensor.name, dtype, tensor.shape, write)]
