"""Chooses the range into which weights that were rounded before are rounded again.

Such weights take few values. Scaled by anything but a power of two, as from a range of 448 to one
of 120, most of them may round the same way, which makes the whole matrix 2% too large or small.
"""

import numpy as np

from weighbridge.checkpoint import Tensor
from weighbridge_kernels import floats, fp8
from weighbridge_kernels.blocks import Block
from weighbridge_kernels.dtypes import E4M3, F32, U8

_SAMPLE_ROWS = 128
_MOST_GAIN_ERROR = 0.01
_CODES = np.arange(0x7F, dtype=U8).view(E4M3).astype(F32)


def unbiased_limit(weight: Tensor, block: Block, limit: float, peak: float | None = None) -> float:
    """Returns `limit` or, if that biases the first rows, the lower code that keeps them best.

    `peak` is the largest magnitude, where one scale covers all of the weight.
    """
    if not weight.encoding.quantized:
        return limit
    values = weight.read(0, min(weight.rows, _SAMPLE_ROWS), F32)
    amax = floats.amax(values, block) if peak is None else np.full((1, 1), peak, F32)
    if not np.isfinite(amax).all():  # The caller refuses such a weight, by its name.
        return limit

    def sums(largest: float) -> list[float]:
        scales = fp8.scales_for(amax, largest, F32)
        by_row = fp8.row_errors(values, fp8.quantize(values, scales, block), scales, block)
        return [float(each) for each in by_row.sum(axis=0)]

    energy, _, product = sums(limit)
    if abs(product - energy) <= _MOST_GAIN_ERROR * energy:
        return limit
    lower = [float(code) for code in _CODES if limit / 2 < code < limit]
    return min([limit, *lower], key=lambda largest: sums(largest)[1])
