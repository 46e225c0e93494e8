"""Keeps running models within the machine's memory."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

import psutil
from pydantic import ByteSize, TypeAdapter, ValidationError

from weighbridge.checkpoint import Checkpoint
from weighbridge.errors import WeighbridgeError

_CGROUP = Path("/sys/fs/cgroup")
_LIMIT_FILES = ("memory.max", "memory/memory.limit_in_bytes")
_SETTING = "WEIGHBRIDGE_MODEL_MEMORY"


def fits_in_memory(checkpoints: Sequence[Checkpoint], free_on_gpu: int | None) -> bool:
    needed = sum(4 * t.rows * t.cols for c in checkpoints for t in c.tensors.values())
    if setting := os.environ.get(_SETTING):
        try:
            return needed <= TypeAdapter(ByteSize).validate_python(setting)
        except ValidationError:
            message = f"{_SETTING} is {setting!r}; set it to a size, such as 8GB"
            raise WeighbridgeError("invalid_setting", message) from None
    # The other half is for activations, and for the job in the next slot.
    return needed <= (_available_bytes() if free_on_gpu is None else free_on_gpu) // 2


def release_freed_memory() -> None:
    """glibc keeps freed memory that lies between live blocks, which would add up layer by layer."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _available_bytes() -> int:
    """Past a container's limit, the kernel kills the worker."""
    free = psutil.virtual_memory().available
    for name in _LIMIT_FILES:
        try:
            limit = int((_CGROUP / name).read_text())
        except (OSError, ValueError):  # no such controller, or the word "max"
            continue
        free = min(free, limit - psutil.Process().memory_info().rss)
    return int(free)
