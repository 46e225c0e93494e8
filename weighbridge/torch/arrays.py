"""Converts between numpy and torch, also for the dtypes that neither hands to the other."""

import numpy as np
import torch

from weighbridge.checkpoint import Band, Tensor
from weighbridge.storage.parallel import Pool
from weighbridge.writing.stored import read_finite
from weighbridge_kernels.dtypes import Array, DType


def to_torch(array: Array) -> torch.Tensor:
    """Shares the array's memory, unless that is read-only."""
    dtype: torch.dtype = getattr(torch, array.dtype.name)
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype)
    raw = np.require(array, requirements=["C", "W", "A"]).reshape(-1).view(np.uint8)
    return torch.from_numpy(raw).view(dtype).reshape(array.shape)


def numpy_dtype(tensor: torch.Tensor) -> DType:
    return np.dtype(str(tensor.dtype).removeprefix("torch."))


def to_numpy(tensor: torch.Tensor) -> Array:
    """Shares the tensor's memory, if that is contiguous."""
    if tensor.numel() == 0:
        return np.empty(tensor.shape, numpy_dtype(tensor))
    raw = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()
    return raw.view(numpy_dtype(tensor)).reshape(tensor.shape)


def is_native(values: object) -> bool:
    """Returns whether the CPU's float32 kernels take these values."""
    return (
        type(values) is torch.Tensor
        and values.is_cpu
        and values.dtype == torch.float32
        and not values.requires_grad
        and values.numel() > 0
    )


def load_tensor(tensor: Tensor, dtype: DType, pool: Pool, finite: bool = False) -> torch.Tensor:
    """Decodes the whole tensor in parallel. Only floats take `dtype`; `finite` refuses NaN."""
    dtype = dtype if tensor.is_float else tensor.dtype
    values = np.empty((tensor.rows, tensor.cols), dtype)

    def fill(band: Band) -> None:
        rows = read_finite(tensor, band, dtype) if finite else tensor.read(*band, dtype)
        values[slice(*band)] = rows

    list(pool.map(fill, tensor.bands()))
    return to_torch(values.reshape(tensor.shape))
