"""Checks that the factors which smoothing puts on rows and columns cancel each other.

AWQ and SmoothQuant multiply a layer's columns by factors, and divide whatever feeds the layer by
the same: a norm's weight, or another layer's rows. So a wrong scale hides in any one tensor, but
it shows as a product other than 1 along the chain from the norm to the last layer.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from weighbridge.checkpoint import Tensor
from weighbridge.contract.document import Document
from weighbridge.contract.finding_codes import Cause, FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.roles import module_of
from weighbridge_kernels.dtypes import Array

MIN_ROWS_TO_FIT = 16
_KEPT_FACTORS = 32
_NOISE = 0.04
_EVEN = 0.015
_MAX_IMBALANCE = math.log(1.12)
_MAX_UNEXPLAINED = 0.25
_MAX_CHAIN = 3


class Factors(Document):
    """These are the logarithms of the factors on a tensor's first rows and columns."""

    tensor: str
    shape: tuple[int, ...]
    rows: list[float]
    columns: list[float] = []  # noqa: RUF012 - pydantic copies defaults
    """A vector has none."""
    middle: float = 0
    """This lies halfway between the extremes of all columns. AWQ keeps it at 0."""


class Balance(NamedTuple):
    cancelled: set[str]
    """These tensors' factors are made up for by their neighbours'."""
    findings: list[Finding]


def fit_factors(expected: Array, stored: Array) -> tuple[Array, Array]:
    """Returns a factor for each row and each column, by alternating least squares."""
    product, energy = expected * stored, np.square(expected)
    rows = np.ones(len(expected), expected.dtype)
    for _ in range(3):
        columns = _ratio(np.einsum("i,ij->j", rows, product), np.einsum("i,ij->j", rows**2, energy))
        rows = _ratio(
            np.einsum("ij,j->i", product, columns), np.einsum("ij,j->i", energy, columns**2)
        )
    typical = np.median(rows)
    return rows / typical, columns * typical


def fitted_factors(tensor: Tensor, expected: Array, stored: Array) -> list[Factors]:
    """Returns the factors on a tensor's first rows, unless it has none."""
    name, shape = tensor.name, tensor.shape[-2:]
    if len(tensor.shape) == 1:
        # Some families' norms multiply by one more than their weight, so both forms count.
        forms = (_ratio(stored[0] + one, expected[0] + one) for one in (0, 1))
        return [Factors(tensor=name, shape=shape, rows=_first(factors)) for factors in forms]
    if min(expected.shape) < MIN_ROWS_TO_FIT:
        return []
    rows, columns = fit_factors(expected, stored)
    kept = _first(rows), _first(columns)
    middle = math.log(columns.max() * columns.min()) / 2
    if np.abs(np.concatenate(kept)).mean() < _NOISE / 2 and abs(middle) < _MAX_IMBALANCE:
        return []
    left = stored - expected * columns * rows[:, None]
    if np.square(left).sum() > _MAX_UNEXPLAINED * np.square(stored).sum():
        return []
    return [Factors(tensor=name, shape=shape, rows=kept[0], columns=kept[1], middle=middle)]


def balance(all_factors: Sequence[Factors]) -> Balance:
    by_parent: dict[str, list[Factors]] = defaultdict(list)
    for each in all_factors:
        by_parent[next(_modules_around(each))].append(each)

    def feeders(fed: Factors) -> list[Factors]:
        """Returns the neighbour whose rows best undo these columns, or else all that might."""
        near = (each for around in _modules_around(fed) for each in by_parent[around])
        fitting = [e for e in near if e is not fed and fed.shape[1] % e.shape[0] == 0]
        best = min(fitting, key=partial(_mismatch, fed), default=None)
        if best and _is_clear(fed, best):
            return [best]
        return [each for each in fitting if _mismatch(fed, each) < _EVEN]

    def chains(chain: list[Factors]) -> Iterator[list[Factors]]:
        """Yields the chain with each run of tensors that may feed its last one."""
        last = chain[-1]
        found = [each for each in feeders(last) if each not in chain] if last.columns else []
        is_fed = any(_is_clear(last, feeder) for feeder in found)
        if len(chain) > 1 and not is_fed and spread_of(last.columns or [0]) < _EVEN:
            yield chain
        if len(chain) < _MAX_CHAIN:
            for feeder in found:
                yield from chains([*chain, feeder])

    ends = (each for each in all_factors if each.columns and spread_of(each.rows) < _NOISE)
    found = [chain for end in ends for chain in chains([end]) if _may_be_smoothed(chain)]
    clear = [chain for chain in found if all(map(_is_clear, chain, chain[1:]))]
    # A layer that feeds another is no end, however even its rows look.
    inner = {each.tensor for chain in clear for each in chain[1:]}
    whole = [c for c in found if c[0].tensor not in inner and abs(_imbalance(c)) < _MAX_IMBALANCE]
    cancelled = {each.tensor for chain in whole for each in chain}
    accounted = inner | cancelled
    broken = [chain for chain in clear if chain[0].tensor not in accounted]
    return Balance(cancelled, _blame(broken, cancelled))


def _blame(broken: Sequence[list[Factors]], cancelled: set[str]) -> list[Finding]:
    """Names each chain's tensor that no sound chain vouches for, and that most others share."""
    # Of the chains that share an end, the one nearest to balance counts.
    worst_first = sorted(broken, key=lambda chain: -abs(_imbalance(chain)))
    chains = {chain[0].tensor: chain for chain in worst_first}.values()
    counts = Counter(each.tensor for chain in chains for each in chain)
    findings = {}
    for chain in chains:
        error, end = _imbalance(chain), chain[0]
        # Two layers in a row compute the same, whichever has the factor, but AWQ's middle tells.
        is_end_likely = abs(end.middle - error) < abs(end.middle)
        names = [each.tensor for each in (chain if is_end_likely else [*chain[1:], end])]
        name = max(names, key=lambda name: (name not in cancelled, counts[name]))
        others = " and ".join(other for other in names if other != name)
        message = (
            f"{name} is about {math.exp(error):.3g} times what it should be: its factors from "
            f"smoothing do not cancel those of {others}. Quantize the model again"
        )
        findings[name] = finding("fail", FindingCode.WRONG_SCALE, message, name, Cause.SCALE_FACTOR)
    return list(findings.values())


def _modules_around(factors: Factors) -> Iterator[str]:
    """Yields the modules that hold the tensor's own, from the nearest to the whole model."""
    parts = module_of(factors.tensor).split(".")
    return (".".join(parts[:count]) for count in reversed(range(len(parts))))


def _ratio(numerator: Array, denominator: Array) -> Array:
    with np.errstate(all="ignore"):
        ratio = numerator / denominator
    return np.where(np.isfinite(ratio) & (ratio > 0), ratio, 1)


def _first(factors: Array) -> list[float]:
    return [round(math.log(factor), 3) for factor in np.resize(factors, _KEPT_FACTORS)]


def spread_of(logarithms: Array | list[float]) -> float:
    return float(np.median(np.abs(np.subtract(logarithms, np.median(logarithms)))))


def _may_be_smoothed(chain: Sequence[Factors]) -> bool:
    """Columns with no pattern may all have a factor, if AWQ gave a few others its inverse."""
    return _is_clear(*chain[:2]) or abs(chain[0].middle) < _MAX_IMBALANCE


def _is_clear(fed: Factors, feeder: Factors) -> bool:
    """Returns whether the feeder's rows undo most of a pattern that is more than noise."""
    spread = spread_of(fed.columns)
    return spread > _EVEN / 3 and _mismatch(fed, feeder) < 0.6 * spread


def _mismatch(fed: Factors, feeder: Factors) -> float:
    return spread_of(np.add(fed.columns, feeder.rows))


def _imbalance(chain: Sequence[Factors]) -> float:
    """Returns the logarithm of the factor that is left on the chain's output."""
    links = [np.add(fed.columns, feeder.rows) for fed, feeder in pairwise(chain)]
    return float(sum(map(np.median, [chain[0].rows, *links, chain[-1].columns or [0]])))
