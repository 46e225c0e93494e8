"""Asks torch whether this machine has a GPU, in a subprocess, so that the worker stays small."""

import logging
import subprocess
import sys
from pathlib import Path

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.request import JobRequest
from weighbridge_workers.records import CPU_QUEUE, GPU_QUEUE
from weighbridge_workers.roster import GPU_DEVICE_FILE

# torch warns of a driver that is too old, and then finds no GPU. The program prints such warnings.
_PROGRAM = """
import warnings
warnings.showwarning = lambda warning, *_: print(*str(warning).split())
from weighbridge.runner.devices import choose_device
choose_device("gpu")
"""
_TIMEOUT_SECONDS = 240
_WSL_DEVICE_FILE = Path("/dev/dxg")

_log = logging.getLogger(__name__)


def require_gpu_driver(request: JobRequest) -> None:
    """Refuses `device: gpu` where no GPU can be, without the seconds that asking torch takes."""
    if request.device == "gpu" and not (GPU_DEVICE_FILE.exists() or _WSL_DEVICE_FILE.exists()):
        message = "device: this machine has no NVIDIA driver; use `auto` or `cpu`"
        raise RequestError(ErrorCode.NO_GPU, message)


def servable_queues(queues: list[str]) -> list[str]:
    """Leaves out the gpu queue if there is no GPU, as its work would fall to the CPU unnoticed."""
    reason = why_no_gpu() if GPU_QUEUE in queues else None
    if reason is None:
        return queues
    message = (
        f"this worker cannot serve the gpu queue, as {reason}; it needs an NVIDIA GPU, torch's "
        "CUDA build, and the driver's libraries on LD_LIBRARY_PATH"
    )
    if CPU_QUEUE not in queues:
        raise RequestError(ErrorCode.NO_GPU, message)
    _log.error("%s", message, extra={"code": ErrorCode.NO_GPU})
    return [CPU_QUEUE]


def why_no_gpu() -> str | None:
    """Returns why units could not use a GPU here, or None if they can."""
    command = [sys.executable, "-P", "-c", _PROGRAM]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"torch was still looking for a GPU after {_TIMEOUT_SECONDS} s"
    if done.returncode == 0:
        return None
    return "; ".join(["torch finds no GPU here", *done.stdout.splitlines()])
