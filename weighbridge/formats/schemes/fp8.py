"""FP8: E4M3 codes with a scale for each block, so that w = code * scale."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from weighbridge.checkpoint import Config, Tensor
from weighbridge.checkpoint.encoding import (
    Activations,
    Encoding,
    InputQuantization,
)
from weighbridge.checkpoint.views import View
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.kv_cache import attention_of, kv_key
from weighbridge.formats.schemes.fp4_tensors import is_mxfp4
from weighbridge.formats.schemes.fp8_rounding import FP8_TOLERANCE, Rounding
from weighbridge.formats.schemes.scheme import Part, Scheme, WrongPartError, calibrated
from weighbridge.writing.banded import EncodedPart
from weighbridge.writing.engine import Stream
from weighbridge.writing.grids import Grid, factors_between
from weighbridge_kernels import fp8
from weighbridge_kernels.blocks import Block, grid_shape
from weighbridge_kernels.dtypes import E4M3, E8M0, F32, U8, Array, DType
from weighbridge_kernels.rounding import Numbers

BLOCK = (128, 128)
MX_BLOCK = (1, 32)
MXFP8_INPUTS = InputQuantization("group", scale_dtype="e8m0", group_size=MX_BLOCK[1])
KV_ROUNDING = InputQuantization("tensor")


@dataclass(frozen=True)
class Fp8(Scheme):
    largest_codes = (448, 224, 240, 120)  # With and without backoff, and the same for Gaudi 2.

    covers: Literal["tensor", "channel"] | Block
    """A config has to give this, as a ragged block's size cannot be told from the shapes."""
    hardware: object = "any"
    # The rest matter only for writing.
    activations: Activations = "dynamic"
    weight_backoff: float = 1
    input_backoff: float = 1
    power_of_two: bool = False
    has_kv_scales: bool = False
    scale_dtype: DType = F32
    is_shared: bool = True
    """A fused group shares a scale that covers a tensor."""

    @property
    def granularity(self) -> str:
        return self.covers if isinstance(self.covers, str) else "block"

    @property
    def parts(self) -> tuple[Part, ...]:
        return "codes", "scales"

    @property
    def block(self) -> Block:
        return (1, 1) if isinstance(self.covers, str) else self.covers

    @property
    def name(self) -> str:
        return f"fp8-{self.granularity}"

    @property
    def hardware_entry(self) -> Config:
        """No runtime reads this entry. It tells a later check which codes are allowed."""
        return {} if self.hardware == "any" else {"hardware": self.hardware}

    def copies(self, weight: Tensor) -> bool:
        """Under a power of two, E4M3 has MXFP4's values, but for those far below the largest."""
        return is_mxfp4(weight)

    def encode(self, weight: Tensor, group: Sequence[Tensor]) -> dict[Part, EncodedPart]:
        rounding = self._rounding(self.weight_backoff)
        if all(map(self.copies, group)):
            rounding = rounding._replace(power_of_two=True)
        if self.covers == "tensor":
            codes, scales = rounding.per_tensor(weight, group if self.is_shared else [weight])
        else:
            block = (1, weight.cols) if self.covers == "channel" else self.block
            codes, scales = rounding.per_block(weight, block)
        parts: dict[Part, EncodedPart] = {"codes": codes, "scales": scales}
        if self.activations == "static":
            scale_for = self._rounding(self.input_backoff).scale_for
            parts["input_scale"] = calibrated(self.scale_dtype, [t.name for t in group], scale_for)
        return parts

    def grid(self, weight: Tensor, group: Sequence[Tensor], stream: Stream) -> Grid:
        rounding, row = self._rounding(self.weight_backoff), (1, weight.cols)
        if self.covers == "tensor":  # Its one scale is that of plain rounding.
            unit = rounding.tensor_scale(group if self.is_shared else [weight], stream)
            return Grid(rounding.codes, Numbers(0, 1, 0, 1), row, (1,), unit=float(unit.item()))
        scales = Numbers(0 if self.power_of_two else 21, fp8.SMALLEST_SCALE, 0, 2.0**100)
        factors = (1.5, 1) if self.power_of_two else factors_between(1, 1.92, 16)
        return Grid(
            rounding.codes, scales, row if self.covers == "channel" else self.block, factors
        )

    def pack(self, codes: Array, scales: Array, zeros: Array | None) -> tuple[Array, ...]:
        stored = fp8.quantize(codes, np.ones((1, 1), F32), (len(codes), codes.shape[1]))
        return (stored,) if self.covers == "tensor" else (stored, scales)

    def encode_kv_scales(self, tensor: Tensor) -> dict[tuple[str, str], EncodedPart]:
        """Plans the KV cache's scales beside a layer's keys, by attention module and `k` or `v`."""
        if not self.has_kv_scales or not (attention := attention_of(tensor)):
            return {}
        (module, layer), scale_for = attention, self._rounding(1).scale_for
        return {(module, part): calibrated(F32, [kv_key(layer, part)], scale_for) for part in "kv"}

    def _rounding(self, backoff: float) -> Rounding:
        return Rounding(largest_code(self.hardware) * backoff, self.power_of_two, self.scale_dtype)

    def decode(
        self, name: str, parts: Mapping[Part, Tensor], inputs: InputQuantization | None
    ) -> Tensor:
        codes, scales = parts["codes"], parts["scales"]
        scales = _PowersOfTwo(scales) if scales.dtype in (E8M0, U8) else scales
        if isinstance(self.covers, str):
            block = (codes.rows if self.covers == "tensor" else 1, codes.cols)
            count = codes.rows // block[0]
            fits, expected = math.prod(scales.shape) == count, f"{count} floats"
        elif min(block := self.covers) < 1:
            raise WrongPartError(
                scales, f"declared with blocks of a positive size, not {list(block)}"
            )
        else:
            grid = grid_shape(codes.shape, block)
            fits, expected = (
                scales.shape == grid,
                f"{list(grid)} floats, for blocks of {list(block)}",
            )
        if not fits or not scales.is_float:
            raise WrongPartError(scales, expected)
        encoding = Encoding(self.name, FP8_TOLERANCE, True, inputs, self.largest_codes)
        return Fp8Tensor(codes, scales, block, encoding, largest_code(self.hardware))


def largest_code(hardware: object) -> float:
    """Gaudi 2 has E4M3's bias, but keeps the highest exponent for infinity and NaN."""
    return 240.0 if hardware == "gaudi2" else fp8.E4M3_MAX


def static_inputs(scale: Callable[[], float], limit: float) -> InputQuantization:
    return InputQuantization("tensor", limit, static_scale=scale)


class Fp8Tensor(Tensor):
    """`block` is (1, cols) for a scale per channel, and the whole shape for one per tensor."""

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        block: Block,
        encoding: Encoding,
        limit: float,
    ) -> None:
        size = codes.stored_bytes + scales.stored_bytes
        super().__init__(codes.name, codes.shape, F32, encoding, size, codes.remote)
        self.codes = codes
        self.scales = scales
        self.block = block
        self.limit = limit
        self._grid: Array | None = None

    def decoder(self, start: int, stop: int) -> partial[Array]:
        grid = self._grid
        if grid is None:
            grid = self.scales.read().astype(F32).reshape(-(-self.rows // self.block[0]), -1)
        # Kept between bands, but not for the life of a checkpoint with many thousand tensors.
        self._grid = grid if stop < self.rows else None
        scales = grid[np.arange(start, stop) // self.block[0]]  # A band may start inside a block.
        return partial(fp8.dequantize, self.codes.read(start, stop), scales, (1, self.block[1]))

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        return self.decoder(start, stop)(dtype)

    def scaled_rows(self, start: int, stop: int) -> tuple[Array, Array] | None:
        if self.block[1] < self.cols:
            return None
        codes, scales, _ = self.decoder(start, stop).args
        return codes, scales

    def row_errors(self, reference: Array, start: int, stop: int) -> Array:
        return fp8.row_errors(reference, *self.decoder(start, stop).args)

    def fault(self, start: int, stop: int) -> Finding | None:
        if self.limit == fp8.E4M3_MAX:
            return None
        peak = float((self.codes.read(start, stop).view(U8) & 0x7F).max(initial=0).view(E4M3))
        message = f"{self.name} holds the code {peak:g}, and its hardware stops at {self.limit:g}"
        return (
            finding("fail", FindingCode.CODE_OUT_OF_RANGE, message) if peak > self.limit else None
        )


class _PowersOfTwo(View):
    """These scales are stored as E8M0 exponents, whichever dtype their bytes were given."""

    def __init__(self, stored: Tensor) -> None:
        super().__init__(stored, stored.shape, F32)

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        return self.whole.read(start, stop).view(E8M0).astype(F32)
