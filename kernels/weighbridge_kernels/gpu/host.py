"""The GPU's kernels behind the CPU's functions: NumPy arrays in, NumPy arrays out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from weighbridge_kernels import errors, floats, fp4, fp8, integers, swizzle
from weighbridge_kernels.backend import Backend
from weighbridge_kernels.gpu import errors as gpu_errors
from weighbridge_kernels.gpu import floats as gpu_floats
from weighbridge_kernels.gpu import fp4 as gpu_fp4
from weighbridge_kernels.gpu import fp8 as gpu_fp8
from weighbridge_kernels.gpu import integers as gpu_integers
from weighbridge_kernels.gpu import swizzle as gpu_swizzle
from weighbridge_kernels.gpu.transfer import download, own_stream, upload

Kernel = Callable[..., Any]

_TWINS: dict[Kernel, Kernel] = {
    errors.row_errors: gpu_errors.row_errors,
    floats.amax: gpu_floats.amax,
    fp4.quantize_nvfp4: gpu_fp4.quantize_nvfp4,
    fp4.quantize_mxfp4: gpu_fp4.quantize_mxfp4,
    fp4.dequantize: gpu_fp4.dequantize,
    fp4.row_errors: gpu_fp4.row_errors,
    fp8.quantize: gpu_fp8.quantize,
    fp8.quantize_rows: gpu_fp8.quantize_rows,
    fp8.quantize_blocks: gpu_fp8.quantize_blocks,
    fp8.dequantize: gpu_fp8.dequantize,
    fp8.row_errors: gpu_fp8.row_errors,
    integers.quantize_int4: gpu_integers.quantize_int4,
    integers.quantize_int8: gpu_integers.quantize_int8,
    integers.dequantize: gpu_integers.dequantize,
    integers.row_errors: gpu_integers.row_errors,
    swizzle.swizzle: gpu_swizzle.swizzle,
}


def backend_on(device: torch.device) -> Backend:
    """Returns what `backend.using` takes."""
    return partial(_run_and_download, device)


def run_on(device: torch.device, kernel: Kernel, *arguments: Any, **options: Any) -> Any:
    """Runs a CPU kernel's twin on the current stream, and leaves the result on the device."""

    def sent(value: Any) -> Any:
        if isinstance(value, np.dtype):
            return getattr(torch, value.name)
        return upload(value, device) if isinstance(value, np.ndarray) else value

    return _TWINS[kernel](*map(sent, arguments), **{name: sent(v) for name, v in options.items()})


def _run_and_download(device: torch.device, kernel: Kernel, *arguments: Any, **options: Any) -> Any:
    with own_stream(device):
        made = run_on(device, kernel, *arguments, **options)
        if isinstance(made, tuple):
            return tuple(None if each is None else download(each) for each in made)
        return download(made)
