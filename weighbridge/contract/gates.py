"""The closed list of gates: what each measures, and on which side of its limit a figure passes."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from weighbridge.contract.finding_codes import FindingCode as Code


class Gate(NamedTuple):
    code: Code
    is_minimum: bool
    wording: str
    chain: Callable[[float, float], float]
    """Gives the limit for two roundings in a row, from the limit for each."""


def _add_noise(first_db: float, second_db: float) -> float:
    return round(-10 * math.log10(10 ** (-first_db / 10) + 10 ** (-second_db / 10)), 1)


TENSOR_GATES = {
    "min_sqnr_db": Gate(Code.SQNR_DB, True, "SQNR is {:.1f} dB", _add_noise),
    "min_row_sqnr_db": Gate(
        Code.ROW_SQNR_DB, True, "the worst row's SQNR is {:.1f} dB", _add_noise
    ),
    "max_gain_error": Gate(Code.GAIN_ERROR, False, "gain is off by {:.4f}", operator.add),
}
GATES = TENSOR_GATES | {
    "max_kl_mean": Gate(Code.KL_MEAN, False, "mean KL is {:.4g}", operator.add),
    "max_perplexity_ratio": Gate(
        Code.PERPLEXITY_RATIO, False, "the perplexity ratio is {:.4g}", operator.mul
    ),
    "min_top1_agreement": Gate(
        Code.TOP1_AGREEMENT, True, "top-1 agreement is {:.3f}", operator.mul
    ),
    "min_cosine": Gate(Code.COSINE, True, "the outputs' cosine is {:.4f}", operator.mul),
}
"""Holds each gate under its name in a request, a report and a `Tolerance`."""
