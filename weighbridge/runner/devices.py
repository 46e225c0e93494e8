"""Chooses the device on which a request's work runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError, WeighbridgeError
from weighbridge_kernels import backend
from weighbridge_kernels.gpu import support
from weighbridge_kernels.gpu.memory import is_out_of_gpu_memory


def choose_device(requested: str) -> torch.device:
    if requested != "cpu" and torch.cuda.is_available():
        # The number is given, as other threads do not share this one's current device.
        return torch.device("cuda", torch.cuda.current_device())
    if requested == "gpu" and not support.is_interpreting():
        raise _no_gpu("torch finds no GPU here")
    return torch.device("cpu")


@contextmanager
def gpu_kernels() -> Iterator[None]:
    """Makes the caller and its pools convert and compare on the GPU."""
    try:
        device = choose_device("gpu")
        if obstacle := support.obstacle(device):
            raise _no_gpu(obstacle)
        from weighbridge_kernels.gpu.host import backend_on

        with backend.using(backend_on(device)):
            yield
    except RuntimeError as error:
        if is_out_of_gpu_memory(error):
            raise out_of_gpu_memory("on a few rows of one tensor", str(error)) from error
        raise


def out_of_gpu_memory(when: str, cause: str) -> WeighbridgeError:
    return WeighbridgeError(
        ErrorCode.OUT_OF_GPU_MEMORY,
        f"the GPU's memory ran out {when} ({' '.join(cause.split())[:200]}); stop what else uses "
        "it, or set `device` to `cpu`",
    )


def _no_gpu(obstacle: str) -> RequestError:
    return RequestError(
        ErrorCode.NO_GPU,
        f"device: {obstacle}; `gpu` needs an NVIDIA GPU, torch's CUDA build and "
        "the extra `weighbridge[gpu]`, so install those, or use `auto` or `cpu`",
    )
