"""How many threads this process should use, and which instruction set its kernels run on."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from weighbridge_kernels import _native

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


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
    quotas = (_quota_in_cores(folder) for folder in _cgroup_folders())
    return math.ceil(min([cores or 1, *quotas]))


def _cgroup_folders() -> Iterator[Path]:
    """This process's CPU cgroups and their ancestors, any of which may hold the limit."""
    try:
        memberships = _CGROUP_MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        # Version 2 names no controllers; version 1 has a mount for each.
        if not controllers or "cpu" in controllers.split(","):
            mount = _CGROUP_ROOT / "cpu" if controllers else _CGROUP_ROOT
            group = PurePosixPath(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _quota_in_cores(folder: Path) -> float:
    try:
        if (folder / "cpu.max").exists():
            quota, period = (folder / "cpu.max").read_text().split()
        else:
            quota = (folder / "cpu.cfs_quota_us").read_text().strip()
            period = (folder / "cpu.cfs_period_us").read_text()
    except OSError:
        return math.inf
    return math.inf if quota in ("max", "-1") else int(quota) / int(period)
