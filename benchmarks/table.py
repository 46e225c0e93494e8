"""What a benchmark reports: our time beside another's from the same run, and the target."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

HEADER = "| Work | Weighbridge | Against | Result | Target |\n|---|--:|--:|--:|---|"


@dataclass(frozen=True)
class Timing:
    name: str
    seconds: Sequence[float]
    peak_bytes: int | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        factor, unit = (1e3, "ms") if self.median < 1 else (1, "s")
        values = (self.median, min(self.seconds), max(self.seconds))
        median, least, most = (_figure(value * factor) for value in values)
        memory = f", {self.peak_bytes / 2**20:,.0f} MiB" if self.peak_bytes else ""
        return f"{median} {unit} ({least} to {most}){memory}"


@dataclass(frozen=True)
class Row:
    work: str
    ours: Timing
    other: Timing
    min_speed: float | None = None
    """The target, as a multiple of the other's speed."""

    max_time: float | None = None
    """Or as a multiple of its time."""

    max_mebibytes: int | None = None

    def __str__(self) -> str:
        speed = self.other.median / self.ours.median
        result = f"{_figure(1 / speed)}x the time" if self.max_time else f"{_figure(speed)}x"
        targets = {}
        if self.min_speed:
            targets[f"{self.min_speed:g}x"] = speed >= self.min_speed
        if self.max_time:
            targets[f"within {self.max_time:g}x"] = 1 / speed <= self.max_time
        if self.max_mebibytes:
            targets[f"{self.max_mebibytes} MiB"] = self.ours.peak_bytes < self.max_mebibytes << 20
        goal = "; ".join(
            f"{name}: {'met' if met else '**missed**'}" for name, met in targets.items()
        )
        return (
            f"| {self.work} | {self.ours} | {self.other.name}: {self.other} | {result} | {goal} |"
        )


def against_target(figure: str, target: str, is_met: bool) -> str:
    return f"{figure} ({target}: {'met' if is_met else '**missed**'})"


def _figure(value: float) -> str:
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"
