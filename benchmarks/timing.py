"""Times rival implementations fairly on a machine that may be busy."""

import math
import platform
import time
from collections.abc import Callable, Mapping
from pathlib import Path


def best_seconds(rivals: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each rival's fastest run. They take turns, so that a noisy moment falls on all alike."""
    best = dict.fromkeys(rivals, math.inf)
    for _ in range(rounds):
        for name, run in rivals.items():
            started = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - started)
    return best


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
