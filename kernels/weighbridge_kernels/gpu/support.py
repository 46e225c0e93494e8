"""Whether the Triton kernels can run on a device. This is safe to import without Triton."""

import os
from functools import cache

import numpy as np
import torch

from weighbridge_kernels.dtypes import BF16
from weighbridge_kernels.gpu.memory import is_out_of_gpu_memory
from weighbridge_kernels.gpu.transfer import download, own_stream, upload
from weighbridge_kernels.reference import fp8 as reference


def is_interpreting() -> bool:
    """Triton then runs kernels in NumPy, very slowly, and the CPU stands in for a GPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def obstacle(device: torch.device) -> str | None:
    """Why they cannot, as a clause."""
    if device.type != "cuda" and not is_interpreting():
        return "torch finds no GPU here"
    return _try_a_kernel(device)


@cache
def _try_a_kernel(device: torch.device) -> str | None:
    """Triton may be installed, and still lack a C compiler or refuse the driver."""
    values = np.linspace(-3, 5, 8192).astype(BF16).reshape(2, -1)
    try:
        from weighbridge_kernels.gpu import fp8

        with own_stream(device):
            found = [download(made) for made in fp8.quantize_rows(upload(values, device), 448)]
    except Exception as error:
        if is_out_of_gpu_memory(error):  # That passes, and so must not be remembered.
            raise
        cause = " ".join(str(error).split())[:300]
        return f"Triton does not run here ({type(error).__name__}: {cause})"
    if [a.tobytes() for a in found] != [a.tobytes() for a in reference.quantize_rows(values, 448)]:
        return "a Triton kernel gives other bytes than the CPU here"
    return None
