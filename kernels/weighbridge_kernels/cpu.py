"""How many threads this process should use, and which instruction set its kernels run on."""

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
    """WEIGHBRIDGE_THREADS if set, else the cores that affinity and the container's limit allow."""
    if setting := os.environ.get("WEIGHBRIDGE_THREADS", "").strip():
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"WEIGHBRIDGE_THREADS: expected a positive integer, found {setting!r}")
        return int(setting)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cores or 1, cgroups.core_limit()))
