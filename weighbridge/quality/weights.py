"""Compares stored weights with the reference's, row by row, in native code."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from weighbridge.parallel import Pool
from weighbridge.quality.gates import findings_of, judge
from weighbridge.quality.pairing import Pair
from weighbridge.report import Finding, GateResult, TensorQuality
from weighbridge.request import Gates
from weighbridge.tensor import Band
from weighbridge_kernels import floats
from weighbridge_kernels.dtypes import Array
from weighbridge_kernels.errors import row_errors


@dataclass(frozen=True)
class Weighed:
    quality: TensorQuality
    gates: list[GateResult]
    findings: list[Finding]


@dataclass(frozen=True)
class _Compared:
    pair: Pair
    band: Band
    sums: Array | None
    """Per row: sum r^2, sum (r - c)^2, sum r c. None if the bits are equal."""

    as_demanded: bool = True


def weigh_tensors(
    pairs: Sequence[Pair], overrides: Gates, on_progress: Callable[[int], None]
) -> Iterator[Weighed]:
    remote = any(pair.reference.remote or pair.candidate.remote for pair in pairs)
    work = ((pair, band) for pair in pairs for band in _bands(pair))
    with Pool(remote) as pool:
        for pair, bands in groupby(pool.map(_compare, work), key=lambda band: band.pair):
            yield _judge(pair, list(bands), overrides)
            on_progress(pair.reference.stored_bytes)


def _bands(pair: Pair) -> list[Band]:
    return list(pair.reference.bands(pair.candidate.row_block, pair.candidate.remote)) or [(0, 0)]


def _same_bits(first: Array, second: Array) -> bool:
    return first.dtype == second.dtype and first.tobytes() == second.tobytes()


def _compare(work: tuple[Pair, Band]) -> _Compared:
    pair, band = work
    if band == (0, 0):
        return _Compared(pair, band, None)
    expected = pair.reference.read(*band)
    if pair.candidate.encoding.quantized and pair.reference.is_float:
        sums = pair.candidate.row_errors(expected, *band)
        return _Compared(pair, band, sums, as_demanded=not (pair.must_equal and sums[:, 1].any()))
    stored = pair.candidate.read(*band)
    if _same_bits(expected, stored):
        return _Compared(pair, band, None)
    if not (pair.reference.is_float and pair.candidate.is_float):
        return _Compared(pair, band, None, as_demanded=False)
    is_rounded = _same_bits(floats.cast(expected, stored.dtype), stored)
    sums = _row_sums(expected, stored)
    return _Compared(pair, band, sums, as_demanded=is_rounded or not pair.must_equal)


def _row_sums(expected: Array, stored: Array) -> Array:
    sums = row_errors(expected, stored)
    if np.isfinite(sums).all():
        return sums
    # Masks hold infinities, which are no error where both sides have them.
    masked = np.isinf(stored) & (floats.cast(expected, stored.dtype) == stored)
    return row_errors(*(np.where(masked, np.zeros((), v.dtype), v) for v in (expected, stored)))


def _all_sums(pair: Pair, bands: list[_Compared]) -> Array:
    def sums_of(compared: _Compared) -> Array:
        if compared.sums is not None:
            return compared.sums
        values = pair.reference.read(*compared.band)
        return _row_sums(values, values)

    return np.concatenate([sums_of(compared) for compared in bands])


def _decibels(signal: Array, noise: Array) -> float:
    """Of the worst entry. No noise is infinitely good, and NaN stays NaN."""
    with np.errstate(all="ignore"):
        return float(np.where(noise == 0, np.inf, 10 * np.log10(signal / noise)).min())


def _figures(pair: Pair, sums: Array) -> tuple[float, float, float]:
    """SQNR, row SQNR and gain. Stacked experts are scored one by one, and the worst counts."""
    shape = pair.reference.shape
    experts = shape[0] if len(shape) == 3 and "expert" in pair.reference.name else 1
    energy, error, product = sums.reshape(experts, -1, 3).transpose(2, 0, 1)
    # A row near zero may be all error under a shared scale, and harms nothing.
    row_signal = np.maximum(energy, energy.mean(axis=1, keepdims=True))
    total = energy.sum(axis=1)
    with np.errstate(all="ignore"):
        gains = np.where(total == 0, 1, product.sum(axis=1) / total)
    gain = float(gains[np.abs(gains - 1).argmax()])
    return _decibels(total, error.sum(axis=1)), _decibels(row_signal, error), gain


def _judge(pair: Pair, bands: list[_Compared], overrides: Gates) -> Weighed:
    stored = pair.candidate
    findings = []
    if not all(band.as_demanded for band in bands):
        message = f"{stored.name} should hold the reference's values, and does not"
        findings.append(
            Finding(severity="fail", code="not_equal", tensor=stored.name, message=message)
        )
    quality = TensorQuality(
        name=stored.name, shape=stored.shape, encoding=stored.encoding.name, exact=not findings
    )
    if all(band.sums is None or not band.sums[:, 1].any() for band in bands):
        return Weighed(quality, [], findings)
    sqnr, row_sqnr, gain = _figures(pair, _all_sums(pair, bands))
    figures = {"min_sqnr_db": sqnr, "min_row_sqnr_db": row_sqnr, "max_gain_error": abs(gain - 1)}
    gates = [judge(n, v, pair.tolerance, overrides, stored.name) for n, v in figures.items()]
    measured = {
        "sqnr_db": round(sqnr, 3),
        "row_sqnr_db": round(row_sqnr, 3),
        "gain": round(gain, 6),
    }
    quality = quality.model_copy(update={"exact": False, **measured})
    return Weighed(quality, gates, findings + findings_of(gates))
