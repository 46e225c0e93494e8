"""A weight stored as E4M3 codes with a scale per block: w = code * scale."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.encoding import Encoding, InputQuantization, Limits, Tolerance
from weighbridge.checkpoint.views import View
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.formats.schemes.parts import Parts
from weighbridge_kernels import fp8
from weighbridge_kernels.blocks import Block, grid_shape
from weighbridge_kernels.dtypes import E4M3, E8M0, F32, U8, Array, DType

FP8_TOLERANCE = Tolerance(min_sqnr_db=Limits(30, 28), min_row_sqnr_db=Limits(24, 18))


def largest_code(hardware: object) -> float:
    """Gaudi 2 has E4M3's bias, but keeps the highest exponent for infinity and NaN."""
    return 240.0 if hardware == "gaudi2" else fp8.E4M3_MAX


def fp8_encoding(granularity: str, inputs: InputQuantization | None) -> Encoding:
    return Encoding(f"fp8-{granularity}", FP8_TOLERANCE, inputs=inputs)


def static_inputs(scale: Callable[[], float], limit: float = fp8.E4M3_MAX) -> InputQuantization:
    return InputQuantization("tensor", limit, static_scale=scale)


class Fp8Tensor(Tensor):
    """`block` is (1, cols) for a scale per channel, and the whole shape for one per tensor."""

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        block: Block,
        encoding: Encoding,
        limit: float = fp8.E4M3_MAX,
    ) -> None:
        size = codes.stored_bytes + scales.stored_bytes
        super().__init__(codes.name, codes.shape, F32, encoding, size, codes.remote)
        self.codes = codes
        self.scales = scales
        self.block = block
        self.limit = limit
        self._grid: Array | None = None

    def _band_scales(self, start: int, stop: int) -> Array:
        """A row of scales for each row of the band, which may start inside a block."""
        grid = self._grid
        if grid is None:
            grid = self.scales.read().astype(F32).reshape(-(-self.rows // self.block[0]), -1)
        # Kept between bands, but not for the life of a checkpoint with many thousand tensors.
        self._grid = grid if stop < self.rows else None
        return grid[np.arange(start, stop) // self.block[0]]

    def operands(self, start: int, stop: int) -> tuple[Array, Array, Block]:
        """What `fp8.dequantize` takes to decode these rows, on whichever device."""
        return self.codes.read(start, stop), self._band_scales(start, stop), (1, self.block[1])

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        return fp8.dequantize(*self.operands(start, stop), dtype)

    def row_errors(self, reference: Array, start: int, stop: int) -> Array:
        codes, scales, block = self.operands(start, stop)
        if self.limit < fp8.E4M3_MAX:
            self._require_range(codes)
        return fp8.row_errors(reference, codes, scales, block)

    def _require_range(self, codes: Array) -> None:
        peak = float((codes.view(U8) & 0x7F).max(initial=0).view(E4M3))
        if peak > self.limit:
            raise CheckpointError.relayed(
                FindingCode.CODE_OUT_OF_RANGE,
                f"{self.name} holds the code {peak:g}, and its hardware stops at {self.limit:g}",
            )


class _PowersOfTwo(View):
    """Scales stored as E8M0 exponents, whichever dtype their bytes were given."""

    def __init__(self, stored: Tensor) -> None:
        super().__init__(stored, stored.shape, F32)

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        return self.whole.read(start, stop).view(E8M0).astype(F32)


def fp8_weight(
    parts: Parts,
    codes: Tensor,
    scales: Tensor,
    covers: Literal["tensor", "channel"] | Block,
    inputs: InputQuantization | None,
    limit: float = fp8.E4M3_MAX,
) -> Fp8Tensor:
    """`covers` comes from the config: a ragged block's size cannot be told from the shapes."""
    scales = _PowersOfTwo(scales) if scales.dtype in (E8M0, U8) else scales
    if isinstance(covers, str):
        block = (codes.rows if covers == "tensor" else 1, codes.cols)
        count = codes.rows // block[0]
        fits, expected = math.prod(scales.shape) == count, f"{count} floats"
    elif min(covers) < 1:
        raise parts.wrong(scales, f"declared with blocks of a positive size, not {list(covers)}")
    else:
        block, grid = covers, grid_shape(codes.shape, covers)
        fits, expected = scales.shape == grid, f"{list(grid)} floats, for blocks of {list(block)}"
    if not fits or not scales.is_float:
        raise parts.wrong(scales, expected)
    encoding = fp8_encoding(covers if isinstance(covers, str) else "block", inputs)
    return Fp8Tensor(codes, scales, block, encoding, limit)
