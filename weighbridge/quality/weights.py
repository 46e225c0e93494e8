"""Compares stored weights with the reference's, row by row, in native code."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np

from weighbridge.checkpoint import Band, Tensor
from weighbridge.checkpoint.views import RowRange
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.finding_codes import Cause, FindingCode
from weighbridge.contract.findings import Finding, finding, finding_of_error
from weighbridge.contract.report import GateResult, TensorQuality
from weighbridge.contract.request import Gates
from weighbridge.families.experts import expert_stack_of
from weighbridge.families.roles import Role, role_of
from weighbridge.quality.diagnosis import Diagnosis, diagnose, find_twin
from weighbridge.quality.gates import finding_of, judge
from weighbridge.quality.group_scales import find_wrong_scale
from weighbridge.quality.moved_weights import MAY_BE_ON_PURPOSE
from weighbridge.quality.pairing import Pair
from weighbridge.quality.rescaling import MIN_ROWS_TO_FIT, Factors, fitted_factors
from weighbridge.quality.yardsticks import response_of
from weighbridge.storage.parallel import Pool
from weighbridge.writing.stored import is_sound
from weighbridge_kernels import floats
from weighbridge_kernels.dtypes import F32, Array
from weighbridge_kernels.errors import row_errors

_MAX_TWIN_SEARCHES = 16
_UNRELATED_DB = 3


@dataclass(frozen=True)
class Comparison:
    quality: TensorQuality | None
    """It is None where there is no reference."""

    gates: list[GateResult]
    finding: Finding | None
    factors: Sequence[Factors] = ()


@dataclass(frozen=True)
class _ComparedBand:
    pair: Pair
    band: Band
    sums: Array | None = None
    """Each row has sum r^2, sum (r - c)^2 and sum r c, unless the bits are equal."""

    fault: Finding | None = None
    wrong_scale: Finding | None = None
    factors: Sequence[Factors] = ()
    response: float = 0


def compare_tensors(
    pairs: Sequence[Pair],
    references: Callable[[], Iterable[Tensor]],
    overrides: Gates,
    on_progress: Callable[[int], None],
    may_be_moved: bool = False,
) -> Iterator[Comparison]:
    """`references` returns all that a misplaced tensor could be.

    Another tool's weights `may_be_moved` on purpose, so their scales are looked at more closely.
    """
    searches = 0

    def explain(pair: Pair, sums: Array, sqnr: float) -> Diagnosis | None:
        nonlocal searches
        cause = diagnose(pair, sums)
        if cause is None and sqnr < _UNRELATED_DB and searches < _MAX_TWIN_SEARCHES:
            searches += 1
            return find_twin(pair, references())
        return cause

    remote = any(pair.reference.remote or pair.candidate.remote for pair in pairs)
    work = ((pair, band) for pair in pairs for band in _bands(pair))
    with Pool(remote) as pool:
        compared = pool.map(partial(_compare, may_be_moved), work)
        for pair, bands in groupby(compared, key=lambda band: band.pair):
            yield _judge(pair, list(bands), overrides, explain)
            pair.reference.release()
            pair.candidate.release()
            on_progress(pair.reference.stored_bytes)


def _bands(pair: Pair) -> list[Band]:
    bands = list(pair.reference.bands(pair.candidate.row_block, pair.candidate.remote))
    if len(bands) > 1 and bands[-1][1] - bands[-1][0] < MIN_ROWS_TO_FIT:
        bands[-2:] = [(bands[-2][0], bands[-1][1])]
    return bands or [(0, 0)]


def _same_bits(first: Array, second: Array) -> bool:
    if first.dtype != second.dtype:
        return False
    # Wide words keep the comparison's temporary small.
    word = f"u{math.gcd(first.nbytes, 8)}"
    return np.array_equal(first.ravel().view(word), second.ravel().view(word))


def _own_cause(pair: Pair, fault: Finding) -> Finding:
    """Returns a fault that needs no diagnosis, and makes the tensor's figures moot."""
    return fault.model_copy(update={"tensor": pair.candidate.name, "cause": fault.code})


def _compare(may_be_moved: bool, work: tuple[Pair, Band]) -> _ComparedBand:
    pair, band = work
    if band == (0, 0):
        return _ComparedBand(pair, band)
    name = pair.candidate.name
    try:
        expected = pair.reference.read(*band)
        sums, problem = _measure(pair, band, expected)
        fault = pair.candidate.fault(*band)
        if band[0] == 0 and not _has_usable_input_scale(pair.candidate):
            message = (
                f"{name} has an input scale that is no positive, finite number; calibrate it again"
            )
            fault = finding("fail", FindingCode.UNUSABLE_SCALE, message)
    except CheckpointError as error:  # Its stored parts contradict each other.
        sums, problem, fault = None, None, finding_of_error(error)
    if fault is None and problem is FindingCode.NON_FINITE:
        fault = finding("fail", problem, f"{name} holds NaN or Inf")
    if fault is None and problem:
        message = f"{name} should hold the reference's values, and does not"
        return _ComparedBand(pair, band, sums, finding("fail", problem, message, name))
    compared = _ComparedBand(pair, band, sums, fault and _own_cause(pair, fault))
    if pair.yardstick and not fault:
        return replace(compared, response=response_of(pair.candidate.read(*band, F32), band[0]))
    if may_be_moved and not fault and sums is not None and 0 < sums[:, 1].sum() < math.inf:
        return _with_scales(compared, expected)
    return compared


def _with_scales(compared: _ComparedBand, expected: Array) -> _ComparedBand:
    tensor, (start, stop) = compared.pair.candidate, compared.band
    groups = tensor.column_groups()
    if start > 0 and groups is None:
        return compared
    expected, stored = floats.cast(expected, F32), tensor.read(start, stop, F32)
    if start == 0:
        compared = replace(compared, factors=fitted_factors(tensor, expected, stored))
    if groups is None or not (wrong := find_wrong_scale(expected, stored, groups)):
        return compared
    message = (
        f"{tensor.name} has a wrong scale: group {wrong.group} of row {start + wrong.row} is "
        f"{wrong.gain:.3g} times the reference's. Quantize the model again"
    )
    found = finding("fail", FindingCode.WRONG_SCALE, message, tensor.name, Cause.SCALE_FACTOR)
    return replace(compared, wrong_scale=found)


def _has_usable_input_scale(weight: Tensor) -> bool:
    inputs = weight.encoding.inputs
    scale = inputs.static_scale() if inputs and inputs.static_scale else 1
    # Tools leave 0 where no token reached an expert, and runtimes take the experts' largest.
    return 0 < scale < math.inf or (scale == 0 and expert_stack_of(weight.name) is not None)


def _measure(pair: Pair, band: Band, expected: Array) -> tuple[Array | None, FindingCode | None]:
    is_alone = pair.candidate is pair.reference
    if pair.candidate.encoding.quantized and pair.reference.is_float:
        sums = pair.candidate.row_errors(expected, *band)
        if is_alone:
            return None, None if np.isfinite(sums).all() else FindingCode.NON_FINITE
        return sums, FindingCode.NOT_EQUAL if pair.must_equal and sums[:, 1].any() else None
    stored = expected if is_alone else pair.candidate.read(*band)
    if not is_sound(pair.candidate, stored):
        return None, FindingCode.NON_FINITE
    if is_alone or _same_bits(expected, stored):
        return None, None
    if not (pair.reference.is_float and pair.candidate.is_float):
        return None, None if np.array_equal(expected, stored) else FindingCode.NOT_EQUAL
    is_wrong = pair.must_equal and not _same_bits(floats.cast(expected, stored.dtype), stored)
    return _row_sums(expected, stored), FindingCode.NOT_EQUAL if is_wrong else None


def _row_sums(expected: Array, stored: Array) -> Array:
    sums = row_errors(expected, stored)
    if np.isfinite(sums).all():
        return sums
    # Masks hold infinities, which are no error where both sides have them.
    masked = np.isinf(stored) & (floats.cast(expected, stored.dtype) == stored)
    return row_errors(*(np.where(masked, np.zeros((), v.dtype), v) for v in (expected, stored)))


def _all_sums(pair: Pair, bands: list[_ComparedBand]) -> Array:
    def sums_of(compared: _ComparedBand) -> Array:
        if compared.sums is not None:
            return compared.sums
        values = pair.reference.read(*compared.band)
        return _row_sums(values, values)

    return np.concatenate([sums_of(compared) for compared in bands])


def _decibels(signal: Array, noise: Array) -> float:
    """Returns the worst entry's ratio. No noise is infinitely good, and NaN stays NaN."""
    with np.errstate(all="ignore"):
        return float(np.where(noise == 0, np.inf, 10 * np.log10(signal / noise)).min())


def figures_of(reference: Tensor, sums: Array) -> tuple[float, float, float]:
    """Returns the SQNR, the row SQNR and the gain. Of stacked experts, the worst counts."""
    shape = reference.shape
    experts = shape[0] if len(shape) == 3 and "expert" in reference.name else 1
    energy, error, product = sums.reshape(experts, -1, 3).transpose(2, 0, 1)
    # A row near zero may be all error under a shared scale, and harms nothing.
    row_signal = np.maximum(energy, energy.mean(axis=1, keepdims=True))
    total = energy.sum(axis=1)
    with np.errstate(all="ignore"):
        gains = np.where(total == 0, 1, product.sum(axis=1) / total)
    gain = float(gains[np.abs(gains - 1).argmax()])
    return _decibels(total, error.sum(axis=1)), _decibels(row_signal, error), gain


def _zeroed_head(tensor: Tensor, bands: list[_ComparedBand]) -> Finding | None:
    """Tensors that were offloaded while a model was saved come out as zeros."""
    if role_of(tensor) is not Role.HEAD or any(tensor.read(*each.band).any() for each in bands):
        return None
    message = f"{tensor.name} holds only zeros, so the model says nothing; save it again"
    return finding("warn", FindingCode.ZEROED_HEAD, message, tensor.name)


def _response_of_padding(stored: Tensor) -> float:
    """A yardstick covers a head's last rows too, which the reference may not have."""
    if not isinstance(stored, RowRange) or stored.name != stored.whole.name:
        return 0
    padding = RowRange(
        stored.name, (stored.whole.rows - stored.rows, stored.cols), stored.whole, stored.rows
    )
    return sum(
        response_of(padding.read(*band, F32), stored.rows + band[0]) for band in padding.bands()
    )


def _judge(
    pair: Pair,
    bands: list[_ComparedBand],
    overrides: Gates,
    explain: Callable[[Pair, Array, float], Diagnosis | None],
) -> Comparison:
    stored, name = pair.candidate, pair.candidate.name
    faults = [band.fault for band in bands if band.fault]
    found = min(faults, key=lambda fault: fault.cause is None, default=None)
    if stored is pair.reference:
        return Comparison(None, [], found or _zeroed_head(stored, bands))
    quality = TensorQuality(
        name=name, shape=stored.shape, encoding=stored.encoding.name, exact=not faults
    )
    if pair.yardstick and not found:
        response = sum(band.response for band in bands) + _response_of_padding(stored)
        found = pair.yardstick.damage(name, response)
    if (found and found.cause) or all(b.sums is None or not b.sums[:, 1].any() for b in bands):
        return Comparison(quality, [], found)
    sums = _all_sums(pair, bands)
    sqnr, row_sqnr, gain = figures_of(pair.reference, sums)
    figures = {"min_sqnr_db": sqnr, "min_row_sqnr_db": row_sqnr, "max_gain_error": abs(gain - 1)}
    gates = [judge(gate, value, pair.tolerance, overrides, name) for gate, value in figures.items()]
    found = found or finding_of(gates)
    if found and (likely := explain(pair, sums, sqnr)):
        message = f"{found.message}. Likely cause: {likely.explanation}"
        # Zero points that are one step off cost no more decibels than an outlier can.
        severity = "fail" if likely.cause is Cause.ZERO_POINTS else found.severity
        found = finding(severity, FindingCode(found.code), message, name, likely.cause)
    if pair.yardstick and not found:
        found = pair.yardstick.excess(name, stored.encoding.tolerance)
    if pair.is_narrowed and not (found and found.severity == "fail"):
        message = (
            f"{name} was narrowed from {pair.reference.dtype} to {stored.dtype}, and small changes "
            "in it change the model, as by routing tokens to other experts; keep its dtype"
        )
        found = finding("warn", FindingCode.PRECISION_LOST, message, name)
    measured = {
        "sqnr_db": round(sqnr, 3),
        "row_sqnr_db": round(row_sqnr, 3),
        "gain": round(gain, 6),
    }
    # A cause that explains the whole tensor says more than one of its scales does.
    if not (found and found.severity == "fail" and found.cause not in MAY_BE_ON_PURPOSE):
        found = next((band.wrong_scale for band in bands if band.wrong_scale), found)
    quality = quality.model_copy(update={"exact": False, **measured})
    return Comparison(quality, gates, found, bands[0].factors)
