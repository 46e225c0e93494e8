"""int8 codes with a scale for each row."""

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.encoding import Encoding, InputQuantization, Limits, Tolerance
from weighbridge.checkpoint.views import View
from weighbridge_kernels import int8
from weighbridge_kernels.dtypes import F32, Array, DType

# The worst of SmolLM2's matrices has 38.6 dB, and its worst row 23.8. A row's one outlier sets
# its step, which can leave a healthy row of 14336 weights at 11 dB; a lost row scores 0.
INT8_ENCODING = Encoding(
    "int8-channel",
    Tolerance(min_sqnr_db=Limits(30, 26), min_row_sqnr_db=Limits(18, 8)),
    inputs=InputQuantization("token", int8.INT8_MAX, codes="int8"),
)


class Int8Tensor(View):
    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        super().__init__(codes, codes.shape, F32)
        self.encoding = INT8_ENCODING
        self.scales = scales

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        return int8.dequantize(self.whole.read(start, stop), self.scales.read(start, stop), dtype)
