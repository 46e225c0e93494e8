"""What integer weights should cost in quality, and so their default gates."""

from functools import cache

from weighbridge.checkpoint.encoding import Limits, Tolerance

_INT4 = Tolerance(
    min_sqnr_db=Limits(12, 10),
    min_row_sqnr_db=Limits(7, 4),
    max_gain_error=Limits(0.04, 0.08),
    max_kl_mean=Limits(0.5, 1),
    max_perplexity_ratio=Limits(1.6, 2.4),
    min_top1_agreement=Limits(0.6, None),
    min_cosine=Limits(0.85, 0.7),
)
_INT8 = Tolerance(min_sqnr_db=Limits(30, 26), min_row_sqnr_db=Limits(18, 8))


@cache
def tolerance_of(bits: int, has_groups: bool, has_rounded_inputs: bool) -> Tolerance:
    return _INT4 if bits <= 4 else _INT8
