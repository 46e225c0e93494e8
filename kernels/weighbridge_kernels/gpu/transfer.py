"""Moves arrays to and from a device. This needs no Triton, and works with the CPU as the device.

Each thread has a stream of its own, so one thread's copies overlap another's kernels. Buffers come
from torch's cache of pinned memory, which reuses one only after the copy that used it has ended.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from weighbridge_kernels.dtypes import Array


class _Streams(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[torch.device, torch.cuda.Stream] = {}


_STREAMS = _Streams()


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """What is queued inside has ended when this does."""
    if device.type != "cuda":
        yield
        return
    if device not in _STREAMS.by_device:
        _STREAMS.by_device[device] = torch.cuda.Stream(device)
    stream = _STREAMS.by_device[device]
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()


def adopt(tensor: torch.Tensor) -> torch.Tensor:
    """For one made on another stream, which would else reuse its memory while this one reads it."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor


def upload(array: Array, device: torch.device) -> torch.Tensor:
    staged, view = _staging(array.shape, array.dtype.name, device)
    view[...] = array
    return staged.to(device, non_blocking=True)


def download(tensor: torch.Tensor) -> Array:
    """The array is filled only once the stream has ended."""
    staged, view = _staging(tensor.shape, str(tensor.dtype).removeprefix("torch."), tensor.device)
    staged.copy_(tensor, non_blocking=True)
    return view


def _staging(
    shape: tuple[int, ...], dtype: str, device: torch.device
) -> tuple[torch.Tensor, Array]:
    """One buffer, twice. torch hands NumPy neither bfloat16 nor FP8, but it does their bytes."""
    staged = torch.empty(shape, dtype=getattr(torch, dtype), pin_memory=device.type == "cuda")
    if not staged.numel():
        return staged, np.empty(shape, dtype)
    return staged, staged.view(-1).view(torch.uint8).numpy().view(dtype).reshape(shape)
