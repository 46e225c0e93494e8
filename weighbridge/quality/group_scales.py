"""Finds one wrong scale among the many of a tensor, which none of its overall figures would show.

Each group's gain is measured against the reference. Rounding and GPTQ scatter the gains a little,
and by how much follows from the noise within the group. A wrong scale moves a gain far beyond it.
"""

import numpy as np

from weighbridge.contract.finding_codes import Cause, FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.quality.rescaling import is_even
from weighbridge_kernels.dtypes import Array

_MIN_GAIN_ERROR = 0.15
_MIN_STANDARD_ERRORS = 7
_MIN_ENERGY_SHARE = 0.05
_MAX_SUSPECTS = 8


def group_gains(expected, stored, groups, rows, columns):
    if not is_even(columns):
        expected = expected * columns
    if (np.diff(groups) < 0).any():
        order = groups.argsort(kind="stable")
        expected, stored, groups = expected.take(order, 1), stored.take(order, 1), groups[order]
    ids, starts, sizes = np.unique(groups, return_index=True, return_counts=True)
    energy, product, held = (
        np.add.reduceat(values, starts, axis=1) for values in (expected**2, expected * stored, stored**2)
    )
    gains = product / energy
    noise = (held - gains * product) / (sizes - 1)
    usual = np.median(gains) if is_even(rows) else np.median(gains, axis=1, keepdims=True)
    return gains/usual, noise/usual**2, energy, expected*usual, stored, starts, sizes
