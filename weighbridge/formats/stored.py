"""A tensor as a target will store it, and the plainest way to make one: copy or cast."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from weighbridge.checkpoint import Checkpoint
from weighbridge.engine import Segment, Stream
from weighbridge.errors import CheckpointError
from weighbridge.job import TensorFate
from weighbridge.tensor import Band, Tensor
from weighbridge_kernels import floats
from weighbridge_kernels.dtypes import BF16, F16, F32, Array, DType

FLOAT_DTYPES = {"bfloat16": BF16, "float16": F16, "float32": F32}
_MASK = re.compile(r".*(mask|masked_bias|attn\.bias|attention\.bias)")


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: DType
    shape: tuple[int, ...]
    write: Callable[[Stream], None]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def segment(self) -> Segment:
        return Segment(self.name, self.size, self.write)


def model_dtype(checkpoint: Checkpoint) -> DType:
    name = checkpoint.setting("dtype") or checkpoint.setting("torch_dtype")
    return FLOAT_DTYPES.get(str(name), BF16)


def plain_dtype(tensor: Tensor, checkpoint: Checkpoint, as_stored: bool = False) -> DType:
    """The dtype in which a tensor is kept when it is not to be quantized."""
    if tensor.encoding.quantized:
        return model_dtype(checkpoint)
    return tensor.dtype if as_stored else checkpoint.original_dtypes.get(tensor.name, tensor.dtype)


def fate(tensor: Tensor, action: str, reason: str) -> TensorFate:
    return TensorFate(name=tensor.name, shape=tensor.shape, action=action, reason=reason)


def plain_fate(tensor: Tensor, dtype: DType, reason: str) -> TensorFate:
    action = "decode" if tensor.encoding.quantized else "copy" if dtype == tensor.dtype else "cast"
    return fate(tensor, action, reason)


def non_finite(tensor: Tensor) -> CheckpointError:
    return CheckpointError(
        "non_finite_weight",
        f"{tensor.name} holds NaN or Inf; the source is broken, so export it again",
    )


def require_finite(tensor: Tensor, magnitudes: Array) -> None:
    """For maxima or scales, into which the kernels carry any NaN or Inf of the weights."""
    if not np.isfinite(magnitudes).all():
        raise non_finite(tensor)


def largest(values: Array) -> float:
    """The largest magnitude; NaN if there is one."""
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
        "overflow", f"{tensor.name} holds {peak:.6g}, too large for {dtype}; use a wider dtype"
    )


def store_plain(tensor: Tensor, dtype: DType) -> StoredTensor:
    def write(stream: Stream) -> None:
        for band in tensor.bands():
            stream.submit(partial(read_finite, tensor, band, dtype))

    return StoredTensor(tensor.name, dtype, tensor.shape, write)
