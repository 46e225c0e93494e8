"""The inner loops of calibrated rounding, for any format of codes under scales.

Weights come transposed, as float32 [columns, rows]. A step is a code's value less its zero, so a
weight decodes to step * scale. With `feedback`, column j aims at its value plus feedback[j, i]
times the error of each earlier column i of its span.
"""

from typing import NamedTuple

import numpy as np

from weighbridge_kernels import _native
from weighbridge_kernels.dtypes import F32, Array

MAX_SPAN = 128
"""Feedback links at most so many columns."""


class Numbers(NamedTuple):
    """These are binary floating-point numbers. Integers are those with only the smallest step."""

    mantissa_bits: int
    smallest_step: float
    lowest: float
    highest: float


def search_scales(
    values: Array,
    group_size: int,
    importance: Array,
    feedback: Array | None,
    keeps_nearest: bool,
    factors: Array,
    codes: Numbers,
    scales: Numbers,
    has_zeros: bool,
    threads: int = 1,
) -> tuple[Array, Array | None]:
    """Returns the scales and zeros [groups, rows] that leave the least weighted squared error.

    A candidate is a factor times the scale that just spans the group. Where scales may be negative,
    the group's extreme goes to the lowest code, or to the other end under a negative factor.
    `feedback` is [columns, group_size]. With `keeps_nearest` it counts in the error, but every
    weight gets its nearest code. A group that holds NaN or infinity gets a NaN scale.
    """
    chosen = np.empty((len(values) // group_size, values.shape[1]), F32)
    zeros = np.empty_like(chosen) if has_zeros else None
    _native.rounding_search(
        values, importance, feedback, keeps_nearest, factors, codes, scales, threads, chosen, zeros
    )
    return chosen, zeros


def round_columns(
    values: Array,
    feedback: Array | None,
    groups: Array,
    scales: Array,
    zeros: Array | None,
    codes: Numbers,
    threads: int = 1,
) -> Array:
    """Returns the steps. `groups` gives each column's row of the scales, as int64."""
    steps = np.empty_like(values)
    _native.rounding_round(values, feedback, groups, scales, zeros, codes, threads, steps)
    return steps
