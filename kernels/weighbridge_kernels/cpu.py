"""This process's threads and free memory, and the instruction set that its kernels run on."""

import ctypes
import math
import os

from weighbridge_kernels import _native, cgroups


def instruction_sets() -> list[str]:
    """Those this CPU can run, slowest first. The last is the default."""
    return _native.instruction_sets()


def instruction_set() -> str:
    return _native.instruction_set()


def use_instruction_set(name: str) -> None:
    """Switch every thread of this process. Raises ValueError if the CPU cannot run it."""
    _native.use_instruction_set(name)


def thread_count() -> int:
    """Returns WEIGHBRIDGE_THREADS if it is set, and else the count of cores."""
    if setting := os.environ.get("WEIGHBRIDGE_THREADS", "").strip():
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"WEIGHBRIDGE_THREADS: expected a positive integer, found {setting!r}")
        return int(setting)
    return core_count()


def core_count() -> int:
    """Returns the cores that affinity and the container's limit allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cores or 1, cgroups.core_limit()))


def release_freed_memory() -> None:
    """Has glibc return the freed memory between live blocks."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
