"""Finds one wrong scale among the many of a tensor, which none of its overall figures would show.

Each group's gain is measured against the reference. Rounding and GPTQ scatter the gains a little,
and by how much follows from the noise within the group. A wrong scale moves a gain far beyond it.
"""

from typing import NamedTuple

import numpy as np

from weighbridge.quality.rescaling import MIN_ROWS_TO_FIT, fit_factors, spread_of
from weighbridge_kernels.dtypes import Array

_MIN_GAIN_ERROR = 0.14
_MIN_STANDARD_ERRORS = 7
_MIN_ENERGY_SHARE = 0.05
_MAX_ZEROS = 0.35
_MIN_GROUPS_IN_ROW = 3
_MAX_ROW_SPREAD = 0.01
_MAX_SUSPECTS = 16


class WrongScale(NamedTuple):
    row: int
    group: int
    gain: float


def find_wrong_scale(expected: Array, stored: Array, groups: Array) -> WrongScale | None:
    """`groups` gives each column's group. The rows may be any of a tensor's."""
    if len(expected) >= MIN_ROWS_TO_FIT:
        expected = expected * fit_factors(expected, stored)[1]
    if (np.diff(groups) < 0).any():
        order = groups.argsort(kind="stable")
        expected, stored, groups = expected.take(order, 1), stored.take(order, 1), groups[order]
    names, starts, sizes = np.unique(groups, return_index=True, return_counts=True)
    energy, product, held = (
        np.add.reduceat(values, starts, axis=1)
        for values in (expected**2, expected * stored, stored**2)
    )
    with np.errstate(all="ignore"):
        gains = np.where(energy > 0, product / energy, 1)
        if (usual := _usual_gains(gains)) is None:
            return None
        energy, gains = energy * usual**2, gains / usual
        noise = (held - gains**2 * energy) / (sizes - 1)
        # Of millions of groups, some have little noise by chance, so none is held below its peers.
        usual_noise = np.median(noise / energy, axis=0) * energy
        errors = np.abs(gains - 1) * np.sqrt(energy / np.maximum(noise, usual_noise).clip(1e-30))
    is_off = (np.abs(gains - 1) > _MIN_GAIN_ERROR) & (errors > _MIN_STANDARD_ERRORS)
    # Where a far larger column rounds its neighbours to zero, their factors mean nothing.
    zeros = np.add.reduceat((stored == 0).mean(axis=0), starts) / sizes
    is_off &= zeros < _MAX_ZEROS
    suspects = np.flatnonzero(is_off & (energy > _MIN_ENERGY_SHARE * np.median(energy)))
    for place in suspects[np.argsort(-errors.flat[suspects])][:_MAX_SUSPECTS]:
        row, group = divmod(int(place), len(names))
        columns = slice(starts[group], starts[group] + sizes[group])
        wanted = expected[row, columns] * usual[row]
        if not _is_clipped(wanted, stored[row, columns], float(gains[row, group])):
            return WrongScale(row, int(names[group]), float(gains[row, group]))
    return None


def _usual_gains(gains: Array) -> Array | None:
    """Returns each row's gain, which smoothing may have set, or None if that cannot be told."""
    if gains.shape[1] >= _MIN_GROUPS_IN_ROW:
        return np.asarray(np.median(gains, axis=1, keepdims=True))
    if spread_of(np.log(gains.mean(axis=1))) < _MAX_ROW_SPREAD:
        return np.full((len(gains), 1), np.median(gains))
    return None


def _is_clipped(expected: Array, stored: Array, gain: float) -> bool:
    """Returns whether the group's extremes, which AWQ and others clip, explain its gain."""
    inner = (stored > stored.min()) & (stored < stored.max())
    energy = np.square(expected[inner]).sum()
    if gain > 1 or energy == 0:
        return gain < 1 and bool(stored.any())
    return bool((expected * stored)[inner].sum() / energy > (1 + gain) / 2)
