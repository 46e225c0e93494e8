"""The GPU's kernels behind the CPU's functions: NumPy arrays in, NumPy arrays out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from weighbridge_kernels.backend import Backend
from weighbridge_kernels.gpu import errors, floats, fp4, fp8, swizzle
from weighbridge_kernels.gpu.transfer import download, own_stream, upload

_MODULES = {m.__name__.replace(".gpu.", "."): m for m in (errors, floats, fp4, fp8, swizzle)}


def backend_on(device: torch.device) -> Backend:
    """For `backend.using`."""
    return partial(_run, device)


def _run(device: torch.device, kernel: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    def sent(value: Any) -> Any:
        if isinstance(value, np.dtype):
            return getattr(torch, value.name)
        return upload(value, device) if isinstance(value, np.ndarray) else value

    twin = getattr(_MODULES[kernel.__module__], kernel.__name__)
    with own_stream(device):
        made = twin(*map(sent, arguments), **{name: sent(v) for name, v in options.items()})
        return tuple(map(download, made)) if isinstance(made, tuple) else download(made)
