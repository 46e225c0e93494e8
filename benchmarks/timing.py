"""Times rival functions fairly on a machine that may be busy."""

import time
from collections.abc import Callable, Mapping

from benchmarks.table import Timing

TURNS_PER_ROUND = 5
"""A kernel takes milliseconds, so each round of the suite calls it several times."""


def time_in_turns(rivals: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, Timing]:
    """They take turns, so that a noisy moment falls on all alike. The first turn only warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(1 + rounds * TURNS_PER_ROUND):
        for name, run in rivals.items():
            started = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - started)
    return {name: Timing(name, taken[1:]) for name, taken in seconds.items()}
