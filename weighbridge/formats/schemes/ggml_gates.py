"""Gives each ggml type its default gates, from what it should cost in quality."""

import math
from functools import cache

from weighbridge.checkpoint.encoding import Encoding, Limits, Tolerance
from weighbridge.checkpoint.tensor import plain_encoding
from weighbridge.formats.containers.gguf.types import GgmlType
from weighbridge.formats.schemes.fp8_rounding import FP8_TOLERANCE

# SQNR, row SQNR and gain error at which to warn: just past the worst of 49 matrices of SmolLM2,
# quantized by ggml with and without an importance matrix. Q2_0 has TQ2_0's limits.
_WARN_AT = {
    "Q8_0": (42, 34, 0.015),
    "Q6_K": (31, 23, 0.015),
    "Q5_K": (26, 22, 0.015),
    "Q5_1": (26, 22, 0.015),
    "Q5_0": (24, 17, 0.015),
    "Q4_K": (20, 16, 0.02),
    "Q4_1": (20, 16, 0.015),
    "IQ4_NL": (20, 15, 0.02),
    "IQ4_XS": (20, 15, 0.02),
    "NVFP4": (19, 13, 0.015),
    "Q4_0": (19, 13, 0.03),
    "MXFP4": (17, 12, 0.04),
    "Q3_K": (14, 10, 0.07),
    "IQ3_S": (13.5, 10, 0.05),
    "IQ3_XXS": (11, 7.5, 0.05),
    "Q2_K": (8.5, 5.5, 0.13),
    "IQ2_S": (8, 5.5, 0.1),
    "IQ2_XS": (7, 5, 0.11),
    "IQ2_XXS": (4.5, 1.5, 0.15),
    "IQ1_M": (4.5, 3, 0.25),
    "IQ1_S": (3.3, 2, 0.3),
    "Q1_0": (2.8, 0.6, 0.52),
    "TQ1_0": (1.3, 0.4, 0.6),
    "TQ2_0": (1.3, 0.4, 0.6),
    "Q2_0": (1.3, 0.4, 0.6),
}
# Below this, even a healthy file is far from its original, so running it can only warn.
_LOWEST_DB_FOR_MODEL_GATES = 13


@cache
def encoding_of(kind: GgmlType) -> Encoding:
    if kind.plain_dtype is not None:
        return plain_encoding(kind.plain_dtype)
    tolerance = FP8_TOLERANCE if kind.name == "F8_E4M3" else _tolerance(*_WARN_AT[kind.name])
    return Encoding(kind.name, tolerance)


def _tolerance(sqnr: float, row_sqnr: float, gain: float) -> Tolerance:
    """A zeroed tensor or row scores 0 dB, so every limit stays above that."""
    # KL grows with the power of the noise, from 0.25 at Q4_0's 19 dB.
    kl = round(max(0.08, 0.25 * 10 ** ((19 - max(sqnr, _LOWEST_DB_FOR_MODEL_GATES)) / 10)), 2)
    ratio = round(math.exp(kl), 2)
    gap = max(0.05, 0.4 * kl)  # NVFP4 has this ratio of one less the cosine to KL.
    can_fail = sqnr >= _LOWEST_DB_FOR_MODEL_GATES
    return Tolerance(
        min_sqnr_db=Limits(sqnr, round(max(sqnr - max(2, sqnr / 10.5), sqnr / 2), 1)),
        min_row_sqnr_db=Limits(row_sqnr, max(row_sqnr - (6 if row_sqnr > 20 else 3), row_sqnr / 2)),
        max_gain_error=Limits(gain, round(min(2 * gain, gain + 0.1), 3)),
        max_kl_mean=Limits(kl, 2 * kl if can_fail else None),
        max_perplexity_ratio=Limits(ratio, round(ratio**2 + 0.03, 2) if can_fail else None),
        min_top1_agreement=Limits(round(min(0.82, 1 - 0.57 * kl**0.5), 2), None),
        min_cosine=Limits(round(1 - gap, 2), round(1 - 2 * gap, 2) if can_fail else None),
    )
