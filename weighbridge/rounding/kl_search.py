"""Finds in a few trials how many groups need 8 bits for the verdict's KL to keep within a limit."""

from collections.abc import Sequence
from typing import NamedTuple

from weighbridge.rounding.schedule import TRIALS

_NEAR_ENOUGH = 0.9
_MARGIN = 0.04


class Trial(NamedTuple):
    high_groups: int
    kl: float


def best_trial(trials: Sequence[Trial], limit: float) -> Trial | None:
    return min((trial for trial in trials if trial.kl <= limit), default=None)


def next_count(estimates: Sequence[float], trials: Sequence[Trial], limit: float) -> int | None:
    """Returns how many groups the next trial makes high, or None if the search is over.

    `estimates` has the KL with none of the ranked groups high, with one, and so on up to all.
    """
    best, every = best_trial(trials, limit), len(estimates) - 1
    failures = [trial.high_groups for trial in trials if not trial.kl <= limit]
    most = best.high_groups - 1 if best else every
    least = 1 + max((count for count in failures if count <= most), default=-1)
    if least > most or len(trials) == TRIALS or (best and best.kl >= _NEAR_ENOUGH * limit):
        return None
    if not best and len(trials) == TRIALS - 1:
        return every
    aim = limit * (1 - _MARGIN * (1 if best else max(1, len(failures) ** 2)))
    slope, offset = _fit(estimates, trials)
    counts = range(least, most + 1)
    return next((count for count in counts if slope * estimates[count] + offset <= aim), most)


def _fit(estimates: Sequence[float], trials: Sequence[Trial]) -> tuple[float, float]:
    """Returns the line through the last two trials that turns an estimate into a measurement."""
    points = [(estimates[trial.high_groups], trial.kl) for trial in trials[-2:]]
    if not points:
        return 1, 0
    (first_guess, first), (last_guess, last) = points[0], points[-1]
    if (last - first) * (last_guess - first_guess) > 0:
        slope = (last - first) / (last_guess - first_guess)
        return slope, last - slope * last_guess
    return (last / last_guess if last_guess else 1), 0
