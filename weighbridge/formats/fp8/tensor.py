"""A weight stored as E4M3 codes with a scale per block: w = code * scale."""

import numpy as np

from weighbridge.encoding import Encoding, InputQuantization, Limits, Tolerance
from weighbridge.tensor import Tensor
from weighbridge_kernels import fp8
from weighbridge_kernels.dtypes import E4M3, F32, Array, DType

FP8_TOLERANCE = Tolerance(min_sqnr_db=Limits(30, 28), min_row_sqnr_db=Limits(24, 18))


def fp8_encoding(granularity: str, inputs: InputQuantization | None) -> Encoding:
    return Encoding(f"fp8-{granularity}", FP8_TOLERANCE, inputs=inputs)


def is_fp8(tensor: Tensor) -> bool:
    return tensor.dtype == E4M3 and len(tensor.shape) == 2


class Fp8Tensor(Tensor):
    """`block` is (1, cols) for a scale per channel, and the whole shape for one per tensor."""

    def __init__(
        self, codes: Tensor, scales: Tensor, block: tuple[int, int], encoding: Encoding
    ) -> None:
        size = codes.stored_bytes + scales.stored_bytes
        super().__init__(codes.name, codes.shape, F32, encoding, size, codes.remote)
        self.codes = codes
        self.scales = scales
        self.block = block
        self._grid: Array | None = None

    def _band_scales(self, start: int, stop: int) -> Array:
        """A row of scales for each row of the band, which may start inside a block."""
        grid = self._grid
        if grid is None:
            grid = self.scales.read().astype(F32).reshape(-(-self.rows // self.block[0]), -1)
        # Kept between bands, but not for the life of a checkpoint with many thousand tensors.
        self._grid = grid if stop < self.rows else None
        return grid[np.arange(start, stop) // self.block[0]]

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        codes, scales = self.codes.read(start, stop), self._band_scales(start, stop)
        return fp8.dequantize(codes, scales, (1, self.block[1]), dtype)

    def row_errors(self, reference: Array, start: int, stop: int) -> Array:
        codes, scales = self.codes.read(start, stop), self._band_scales(start, stop)
        return fp8.row_errors(reference, codes, scales, (1, self.block[1]))
