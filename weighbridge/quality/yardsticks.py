"""Judges a weight that calibrated rounding has moved on purpose by its layer's output.

The rounding notes what its own floats make of a fixed input. Stored codes that give anything else
were damaged on the way, however little that shows beside the source's weights.
"""

import math
from dataclasses import replace

import numpy as np

from weighbridge.checkpoint.encoding import Limits, Tolerance
from weighbridge.contract.document import Document
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge_kernels.dtypes import Array

# Decoders differ in a value's last bit. One wrong code of 8 bits is far more, in any real layer.
_MAX_DEVIATION = 1e-6


class Yardstick(Document):
    response: float
    """This is the sum of `response_of` over all bands."""

    norm: float
    sqnr_db: float
    row_sqnr_db: float
    gain_error: float
    """These three say how far the rounding has moved the weight from the source's."""

    output_error: float

    def widen(self, tolerance: Tolerance) -> Tolerance:
        """Returns the tolerance with room for that move."""
        moved = replace(
            tolerance,
            min_sqnr_db=Limits(self.sqnr_db - 0.2, self.sqnr_db - 0.2),
            min_row_sqnr_db=Limits(self.row_sqnr_db - 0.2, self.row_sqnr_db - 0.2),
            max_gain_error=Limits(self.gain_error, self.gain_error),
        )
        return tolerance.with_tensor_gates_of(tolerance.after(moved))

    def damage(self, name: str, response: float) -> Finding | None:
        if abs(response - self.response) <= _MAX_DEVIATION * self.norm:
            return None
        message = f"{name} does not give the output of the weights that calibrated rounding chose"
        return finding("fail", FindingCode.CHANGED_AFTER_ROUNDING, message, name)

    def excess(self, name: str, tolerance: Tolerance) -> Finding | None:
        """An output may not be noisier than weights at which the format's own gate fails."""
        limit = 10 ** (-(tolerance.min_sqnr_db.fail or 0) / 20)
        if self.output_error <= limit:
            return None
        message = (
            f"{name}: rounding adds an error of {self.output_error:.1%} to its output, and its "
            f"format explains {limit:.1%}; `skip` it, or give it 8 bits"
        )
        return finding("warn", FindingCode.OUTPUT_ERROR, message, name)


def response_of(values: Array, first_row: int) -> float:
    """Returns the rows' outputs for a fixed input, summed under a fixed factor for each."""
    rows, cols = values.shape
    outputs = np.einsum("ij,j->i", values, _probe(0, cols))
    return float((outputs * _probe(cols + first_row, rows)).sum())


def _probe(start: int, count: int) -> Array:
    """Returns numbers with no pattern, and with magnitudes from 0.5 to 1.5."""
    places = np.arange(start, start + count, dtype=np.float64)
    spread = np.square(places + 1) * math.sqrt(2) % 2 - 1
    probe: Array = spread + np.copysign(0.5, spread)
    return probe
