"""How much memory a model may take: past a container's limit, the kernel kills the worker."""

from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_LIMIT_FILES = ("memory.max", "memory/memory.limit_in_bytes")


def available_bytes() -> int:
    free = psutil.virtual_memory().available
    for name in _LIMIT_FILES:
        try:
            limit = int((_CGROUP / name).read_text())
        except (OSError, ValueError):  # no such controller, or the word "max"
            continue
        free = min(free, limit - psutil.Process().memory_info().rss)
    return int(free)
