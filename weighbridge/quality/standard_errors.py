"""Estimates how far a mean over tokens would move on another text of the same kind."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.contract.gates import GATES
from weighbridge.contract.report import GateResult, Generation
from weighbridge_kernels.dtypes import Array


def standard_error(values: Array, windows: Sequence[int]) -> float:
    """Takes the windows as independent, as the tokens of one share a topic and a context.

    A few windows may agree by chance, so the error is at least that of independent tokens. A text
    of fewer than four whole windows is cut into quarters instead.
    """
    if len(values) < 2:
        return math.nan
    if len(values) < 4 * max(windows):
        windows = [len(quarter) for quarter in np.array_split(values, min(4, len(values)))]
    with np.errstate(all="ignore"):
        deviations = values - values.mean()
        by_window = np.add.reduceat(deviations, np.cumsum([0, *windows[:-1]]))
        variances = [len(d) / (len(d) - 1) * np.square(d).sum() for d in (by_window, deviations)]
    return float(np.sqrt(np.max(variances))) / len(values)


def near_gates(gates: Iterable[GateResult], generation: Generation | None) -> Iterator[Finding]:
    """Yields a note on each figure that lies within its standard error of one of its limits."""
    if generation is None:
        return
    errors = {
        "max_kl_mean": generation.kl_standard_error,
        "max_perplexity_ratio": generation.perplexity_ratio_standard_error,
        "min_top1_agreement": generation.top1_standard_error,
    }
    for gate in gates:
        error, value = errors.get(gate.name), gate.value
        if not error or value is None:
            continue
        limits = [limit for limit in (gate.fail_at, gate.warn_at) if limit is not None]
        if (limit := next((each for each in limits if abs(value - each) <= error), None)) is None:
            continue
        message = (
            f"{GATES[gate.name].wording.format(value)}, within its standard error ({error:.2g}) of "
            f"the limit {limit:g} of {gate.name}, so another text could give another verdict. Four "
            f"times the {generation.tokens} tokens would halve the error: raise "
            "`validation.tokens` (`--tokens`), and beyond 4,000 also give a longer text in "
            "`validation.text_uri`."
        )
        yield finding("info", FindingCode.NEAR_GATE, message)
