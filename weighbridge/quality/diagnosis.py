"""Names the likely cause of a tensor's error. A cause counts if it explains the numbers."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from weighbridge.checkpoint import Tensor
from weighbridge.contract.finding_codes import Cause
from weighbridge.formats.registry import SCHEMES
from weighbridge.quality.compensation import is_compensated
from weighbridge.quality.moved_weights import RESCALED
from weighbridge.quality.pairing import Pair
from weighbridge.quality.rescaling import fit_factors
from weighbridge_kernels.dtypes import F32, Array

_SAMPLE_ELEMENTS = 1 << 18
_MAX_HEAD_SIZE = 512


class Diagnosis(NamedTuple):
    cause: Cause
    explanation: str


def diagnose(pair: Pair, sums: Array) -> Diagnosis | None:
    """`sums` has each row's sum r^2, sum (r - c)^2 and sum r c. A few rows are read again."""
    energy, error, product = sums.T
    if not np.isfinite(energy).all():
        return Diagnosis(Cause.NON_FINITE, "the reference's tensor holds NaN or Inf")
    if not np.isfinite(error).all():
        return Diagnosis(Cause.NON_FINITE, "its codes or scales hold NaN or Inf")
    if zeroed := _zeroed_rows(pair, (product == 0) & (energy > 0.01 * energy.mean()), sums):
        return zeroed
    count = max(16, _SAMPLE_ELEMENTS // pair.reference.cols)
    start = min(int(error.argmax()) // count * count, max(0, len(sums) - count))
    expected, stored = (_rows(t, start, count) for t in (pair.reference, pair.candidate))
    # A cause must leave no more error than rounding does, and clearly less than there is.
    best, least = None, 0.9 * _energy(expected - stored)
    with np.errstate(all="ignore"):
        for cause, wanted, got in _suspects(pair, expected, stored):
            left = _energy(wanted - got) * _energy(expected) / _energy(wanted)
            if left < least and _explains(pair, wanted, got):
                best, least = cause, 0.8 * left  # a later suspect has more freedom to fit
    if (not best or best.cause in RESCALED) and not pair.yardstick and is_compensated(pair, sums):
        return Diagnosis(Cause.COMPENSATED, "its weights make up for each other, as after GPTQ")
    return best or _permuted(pair) or _transposed(pair)


def find_twin(pair: Pair, references: Iterable[Tensor]) -> Diagnosis | None:
    """Looks through all the reference's tensors of the same shape, so it is for a few only."""
    stored = _rows(pair.candidate, 0, 8)
    for other in references:
        is_rival = other.shape == pair.reference.shape and other is not pair.reference
        if not (is_rival and other.is_float):
            continue
        rival = _rows(other, 0, 8)
        other.release()
        if _explains(pair, rival, stored):
            if _explains(pair, _rows(pair.reference, 0, 8), stored):
                return None
            return Diagnosis(Cause.MISPLACED, f"it holds the weights of {other.name}")
    return None


def _rows(tensor: Tensor, start: int, count: int) -> Array:
    return tensor.read(start, min(start + count, tensor.rows), F32).astype(np.float64)


def _energy(values: Array) -> np.float64:
    return np.float64(np.square(values).sum())


def _explains(pair: Pair, wanted: Array, got: Array) -> bool:
    limit = pair.tolerance.min_sqnr_db.fail or 0
    return bool(_energy(wanted - got) * 10 ** (limit / 10) < _energy(wanted))


def _zeroed_rows(pair: Pair, suspect: Array, sums: Array) -> Diagnosis | None:
    rows = np.flatnonzero(suspect)
    if not len(rows) or _rows(pair.candidate, int(rows[0]), 1).any():
        return None
    shape, is_expert = pair.reference.shape, "expert" in pair.reference.name
    by_expert = sums[:, 2].reshape(shape[0] if is_expert and len(shape) == 3 else 1, -1)
    if not by_expert.any():
        return Diagnosis(Cause.ZEROED_EXPERT if is_expert else Cause.ZEROED, "it is all zeros")
    if len(empty := np.flatnonzero(~by_expert.any(axis=1))):
        return Diagnosis(Cause.ZEROED_EXPERT, f"expert {empty[0]} is all zeros")
    return Diagnosis(
        Cause.ZEROED_ROWS, f"{len(rows)} of its rows, from row {rows[0]}, are all zeros"
    )


def _suspects(
    pair: Pair, expected: Array, stored: Array
) -> Iterator[tuple[Diagnosis, Array, Array]]:
    """Yields each cause, with two arrays that agree if it is the one."""
    dead = np.flatnonzero(~stored.any(axis=0) & expected.any(axis=0))
    if len(dead) and len(stored) >= 8:
        message = f"{len(dead)} of its columns, from column {dead[0]}, are zeros"
        yield Diagnosis(Cause.ZEROED_COLUMNS, message), expected * stored.any(axis=0), stored
    peaks = np.abs(stored).max(axis=1, keepdims=True)
    share = (np.abs(expected) > 1.1 * peaks).mean()
    if 0 < share < 0.9:
        message = f"it is saturated: {share:.1%} of the weights in its worst rows are clipped"
        yield Diagnosis(Cause.SATURATED, message), expected.clip(-peaks, peaks), stored
    amax = np.abs(expected).max()
    factor = (expected * stored).sum() / _energy(expected)
    message = f"its scale is off by a factor of {factor:.3g}"
    yield (
        _inverted(pair, factor, amax) or Diagnosis(Cause.SCALE_FACTOR, message),
        expected,
        stored / factor,
    )
    if min(expected.shape) < 8:
        return
    for axis, code, what in (
        (1, Cause.ROWS_RESCALED, "rows"),
        (0, Cause.COLUMNS_RESCALED, "columns"),
    ):
        factors = (expected * stored).sum(axis, keepdims=True) / np.square(expected).sum(
            axis, keepdims=True
        )
        factors = np.where(np.isfinite(factors) & (factors != 0), factors, 1)
        message = (
            f"its {what} are scaled by factors from {factors.min():.3g} to {factors.max():.3g}"
        )
        typical = float(np.median(factors)), float(np.median(np.abs(expected).max(axis)))
        yield _inverted(pair, *typical) or Diagnosis(code, message), expected, stored / factors
    rows, columns = fit_factors(expected, stored)
    message = "both its rows and its columns are scaled by factors of their own"
    yield Diagnosis(Cause.COLUMNS_RESCALED, message), expected, stored / np.outer(rows, columns)
    if (groups := pair.candidate.column_groups()) is not None:
        members = groups[:, None] == np.unique(groups)
        shifts = ((stored - expected) @ members / members.sum(axis=0)) @ members.T
        message = "each of its groups is shifted, so its zero points are wrong or were misread"
        if _energy(shifts) > _energy(stored - expected) / 2:
            yield Diagnosis(Cause.ZERO_POINTS, message), expected, stored - shifts


def _inverted(pair: Pair, factor: float, amax: float) -> Diagnosis | None:
    """The root of an inverted scale's factor, times the largest value, is the largest code."""
    of_any_scheme = [code for scheme in SCHEMES for code in scheme.largest_codes]
    largest_codes = pair.candidate.encoding.largest_codes or of_any_scheme
    size = max(factor, 1 / factor) if factor > 0 else 0
    code = np.sqrt(size) * amax
    is_exact = size > 16 and any(abs(code / largest - 1) < 0.03 for largest in largest_codes)
    # The scale may have been shared with far larger weights than these.
    if is_exact or (size > 1000 and max(largest_codes) / 90 < code < max(largest_codes)):
        message = f"its scale is inverted, which makes its values about {factor:.3g} times theirs"
        return Diagnosis(Cause.SCALE_INVERTED, message)
    return None


def _permuted(pair: Pair) -> Diagnosis | None:
    """llama.cpp interleaves the two halves of each head of q and k, for its rotary embedding."""
    rows = pair.reference.rows
    expected, stored = (
        _rows(t, 0, _MAX_HEAD_SIZE)[:, :256] for t in (pair.reference, pair.candidate)
    )
    for size in range(4, min(rows, _MAX_HEAD_SIZE) + 1, 2):
        if rows % size or _explains(pair, expected[:size], stored[:size]):
            continue
        order = np.arange(size).reshape(2, -1).T.flatten()
        if _explains(pair, expected[order], stored[:size]) or _explains(
            pair, expected[:size], stored[order]
        ):
            return Diagnosis(
                Cause.PERMUTED, f"its rows are in llama.cpp's order, in heads of {size}"
            )
    return None


def _transposed(pair: Pair) -> Diagnosis | None:
    if len(pair.reference.shape) < 2 or pair.reference.shape[-2] != pair.reference.cols:
        return None
    size = min(64, pair.reference.cols)
    expected, stored = (_rows(t, 0, size)[:, :size] for t in (pair.reference, pair.candidate))
    if _explains(pair, expected.T, stored) and not _explains(pair, expected, stored):
        return Diagnosis(Cause.TRANSPOSED, "it is transposed")
    return None
