"""Rounds a weight to FP8 codes and scales, band by band."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from weighbridge.checkpoint import Band, Tensor
from weighbridge.checkpoint.encoding import Limits, Tolerance
from weighbridge.writing.banded import (
    EncodedPart,
    Form,
    QuantizeBand,
    encode_in_bands,
    group_amax,
    number,
)
from weighbridge.writing.engine import Stream
from weighbridge.writing.stored import require_finite
from weighbridge_kernels import floats, fp8
from weighbridge_kernels.blocks import Block, grid_shape
from weighbridge_kernels.dtypes import E4M3, F32, U8, Array, DType
from weighbridge_kernels.rounding import Numbers

FP8_TOLERANCE = Tolerance(min_sqnr_db=Limits(30, 28), min_row_sqnr_db=Limits(24, 18))

_SAMPLE_ROWS = 128
_MOST_GAIN_ERROR = 0.01
_CODES = np.arange(0x7F, dtype=U8).view(E4M3).astype(F32)


class Rounding(NamedTuple):
    limit: float = fp8.E4M3_MAX
    """The largest magnitude under a scale gets this code."""
    power_of_two: bool = False
    scale_dtype: DType = F32

    def scale_for(self, amax: Array | float) -> Array:
        """A power of two is rounded up, so that it clips nothing."""
        amax = np.array(amax, F32, ndmin=2)
        if not self.power_of_two:
            return fp8.scales_for(amax, self.limit, self.scale_dtype)
        mantissas, exponents = np.frexp(fp8.scales_for(amax, self.limit, F32))
        rounded: Array = np.ldexp(np.float32(1), exponents - (mantissas == 0.5))
        return rounded.astype(self.scale_dtype)

    def quantize(self, weight: Tensor, block: Block, band: Band) -> tuple[Array, Array]:
        """Returns the codes and float32 scales of a band that starts at the edge of a block."""
        values = weight.read(*band)
        if self.power_of_two:
            require_finite(weight, amax := floats.amax(values, block))
            return fp8.quantize(values, scales := self.scale_for(amax), block), scales
        if block == (1, weight.cols):
            codes, scales = fp8.quantize_rows(values, self.limit)
        else:
            codes, scales = fp8.quantize_blocks(values, block, self.limit)
        require_finite(weight, scales)
        return codes, scales

    def per_block(self, weight: Tensor, block: Block) -> list[EncodedPart]:
        """Plans codes, unpadded, and a scale for each block. Those on the edges may be partial."""
        return encode_in_bands(
            weight,
            lambda stream: partial(self._unbiased(weight, block).quantize, weight, block),
            [Form(E4M3, weight.shape), Form(F32, grid_shape(weight.shape, block))],
            block_rows=block[0],
        )

    def per_tensor(self, weight: Tensor, group: Sequence[Tensor]) -> list[EncodedPart]:
        """Plans codes, and the one scale that all of `group` share."""

        def prepare(stream: Stream) -> QuantizeBand:
            scale, whole = self.tensor_scale(group, stream).astype(F32), (weight.rows, weight.cols)
            return lambda band: (fp8.quantize(weight.read(*band), scale, whole),)

        [codes] = encode_in_bands(weight, prepare, [Form(E4M3, weight.shape)])
        return [codes, number(self.scale_dtype, partial(self.tensor_scale, group))]

    def tensor_scale(self, group: Sequence[Tensor], stream: Stream) -> Array:
        peak, first = group_amax(stream, group), group[0]
        return self._unbiased(first, (first.rows, first.cols), peak).scale_for(peak)

    @property
    def codes(self) -> Numbers:
        largest = float(_CODES[self.limit >= _CODES].max())
        return Numbers(3, 2.0**-9, -largest, largest)

    def _unbiased(self, weight: Tensor, block: Block, peak: float | None = None) -> "Rounding":
        """Lowers the limit, if it biases the first rows, to the code that keeps them best.

        Weights that were rounded before take few values. Scaled by anything but a power of two, as
        from a range of 448 to one of 120, most may round the same way, and so be 2% too large.
        """
        if self.power_of_two or not weight.encoding.quantized:
            return self
        values = weight.read(0, min(weight.rows, _SAMPLE_ROWS), F32)
        amax = floats.amax(values, block) if peak is None else np.full((1, 1), peak, F32)
        if not np.isfinite(amax).all():  # The caller refuses such a weight, by its name.
            return self

        def sums(largest: float) -> list[float]:
            scales = fp8.scales_for(amax, largest, F32)
            by_row = fp8.row_errors(values, fp8.quantize(values, scales, block), scales, block)
            return [float(each) for each in by_row.sum(axis=0)]

        energy, _, product = sums(self.limit)
        if abs(product - energy) <= _MOST_GAIN_ERROR * energy:
            return self
        lower = [float(code) for code in _CODES if self.limit / 2 < code < self.limit]
        return self._replace(limit=min([self.limit, *lower], key=lambda code: sums(code)[1]))
