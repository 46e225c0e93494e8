"""Times rival implementations fairly on a machine that may be busy."""

import argparse
import math
import platform
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from weighbridge_kernels import cpu


def best_seconds(rivals: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each rival's fastest run. They take turns, so that a noisy moment falls on all alike."""
    best = dict.fromkeys(rivals, math.inf)
    for _ in range(rounds):
        for name, run in rivals.items():
            started = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - started)
    return best


def set_up_one_thread(description: str | None, rounds: int) -> argparse.Namespace:
    """Parses the options of a kernel's benchmark against torch, and applies them."""
    import torch

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--size", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument(
        "--instruction-set", choices=cpu.instruction_sets(), default=cpu.instruction_set()
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    cpu.use_instruction_set(options.instruction_set)
    return options


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
