"""The limits that Linux control groups put on this process, in version 1 or 2."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def core_limit() -> float:
    """Returns the processor quota in cores, or infinity if there is none."""
    limits = [math.inf]
    for folder in _folders("cpu"):
        words = _words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if words and words[0].isdecimal():
            limits.append(int(words[0]) / int(words[1]))
    return min(limits)


def memory_limit() -> float:
    """Returns the bytes past which the kernel kills, or infinity if there is no limit."""
    names = "memory.max", "memory.limit_in_bytes"
    words = (word for folder in _folders("memory") for word in _words(folder, *names))
    return min((int(word) for word in words if word.isdecimal()), default=math.inf)


def _folders(controller: str) -> Iterator[Path]:
    """Yields this process's groups and their ancestors, any of which may hold the limit."""
    try:
        memberships = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        # Version 2 names no controllers; version 1 has a mount for each.
        if not controllers or controller in controllers.split(","):
            mount = _ROOT / controller if controllers else _ROOT
            group = PurePosixPath(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _words(folder: Path, *names: str) -> list[str]:
    """Returns the words of those files that exist. No limit is spelt `max` or `-1`."""
    words = []
    for name in names:
        with suppress(OSError):
            words += (folder / name).read_text().split()
    return words
