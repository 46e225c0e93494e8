"""Recognizes GPTQ's work, in which each weight makes up for the rounding of those before it.

That adds a little error everywhere. In a row that meets very large inputs it can add more error
than the row has signal, and the layer's output is the better for it.
"""

import numpy as np

from weighbridge.quality.pairing import Pair
from weighbridge_kernels.dtypes import F32, Array

_MAX_FAR_ROWS = 0.05
_MAX_ROW_GAIN_ERROR = 0.5
_MIN_INVERSIONS = 0.01
_SAMPLE_ROWS = 32


def is_compensated(pair: Pair, sums: Array) -> bool:
    """`sums` has each row's sum r^2, sum (r - c)^2 and sum r c."""
    if (groups := pair.candidate.column_groups()) is None:
        return False
    energy, error, product = sums.T
    limits = pair.tolerance
    is_far = error * 10 ** (limits.min_row_sqnr_db.warn / 10) > np.maximum(energy, energy.mean())
    least = 10 ** ((limits.min_sqnr_db.fail or 0) / 10)
    if is_far.mean() > _MAX_FAR_ROWS or error[~is_far].sum() * least > energy[~is_far].sum():
        return False
    if abs(product.sum() / energy.sum() - 1) > limits.max_gain_error.warn:
        return False
    # A far row still holds the reference's weights under its noise. A damaged one does not.
    with np.errstate(all="ignore"):
        gain_errors = np.abs(product / energy - 1)[is_far]
    is_noise = 2 * gain_errors**2 * energy[is_far] < error[is_far]
    if not (is_noise & (gain_errors < _MAX_ROW_GAIN_ERROR)).all():
        return False
    return _share_of_inversions(pair, groups) > _MIN_INVERSIONS


def _share_of_inversions(pair: Pair, groups: Array) -> float:
    """Plain rounding keeps the order of a group's weights. Returns how often a row breaks it."""
    count = min(_SAMPLE_ROWS, pair.reference.rows)
    expected, stored = (each.read(0, count, F32) for each in (pair.reference, pair.candidate))
    order = np.lexsort((stored, expected, np.broadcast_to(groups, expected.shape)))
    is_inverted = np.diff(np.take_along_axis(stored, order, axis=1)) < 0
    return float(np.median((is_inverted & (np.diff(np.sort(groups)) == 0)).mean(axis=1)))
