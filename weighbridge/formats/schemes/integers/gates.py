"""What integer weights should cost in quality, and so their default gates.

The warnings lie a little below the worst tensor that plain rounding leaves in three real models,
in groups of 128. `benchmarks.int_gates` measures that.
"""

from dataclasses import replace
from functools import cache
from typing import Literal

from weighbridge.checkpoint.encoding import Limits, Tolerance

# A tensor's SQNR and its worst row's draw a warning below these, by the number of bits.
_DECIBELS = {2: (2, 0), 3: (8, 4), 4: (14, 8), 5: (19, 12), 6: (24, 16), 7: (29, 20), 8: (34, 24)}
# Under a scale that covers more, one large weight costs all others so many decibels.
_COSTS = {"group": (0, 0), "channel": (3, 7), "tensor": (20, 11)}
_GAIN_ERRORS = {2: Limits(0.2, 0.3), 3: Limits(0.05, 0.1), 4: Limits(0.04, 0.08)}


@cache
def tolerance_of(bits: int, scope: Literal["group", "channel", "tensor"]) -> Tolerance:
    whole, row = (each - cost for each, cost in zip(_DECIBELS[bits], _COSTS[scope], strict=True))
    tolerance = Tolerance(
        min_sqnr_db=Limits(whole, whole - 4), min_row_sqnr_db=Limits(row, row - max(4, bits))
    )
    if bits > 5:
        return tolerance
    return replace(
        tolerance,
        max_gain_error=_GAIN_ERRORS.get(bits, tolerance.max_gain_error),
        max_kl_mean=Limits(0.5, 1),
        max_perplexity_ratio=Limits(1.6, 2.4),
        min_top1_agreement=Limits(0.6, None),
        min_cosine=Limits(0.85, 0.7),
    )
