"""A weight stored as E2M1 codes, two a byte, with a one-byte scale for each block of a row."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.encoding import Encoding, InputQuantization, Limits, Tolerance
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.families.fusion import fused_groups
from weighbridge.formats.schemes.parts import Parts
from weighbridge.storage.storable import storable
from weighbridge_kernels import fp4, swizzle
from weighbridge_kernels.dtypes import E4M3, E8M0, F32, U8, Array, DType

_NVFP4 = Tolerance(
    min_sqnr_db=Limits(19, 17),
    min_row_sqnr_db=Limits(13, 10),
    max_kl_mean=Limits(0.25, 0.5),
    max_perplexity_ratio=Limits(1.25, 1.6),
    min_top1_agreement=Limits(0.72, None),
    min_cosine=Limits(0.9, 0.8),
)
_NVFP4_WITH_INPUTS = replace(
    _NVFP4,
    max_kl_mean=Limits(0.45, 0.9),
    max_perplexity_ratio=Limits(1.5, 2),
    min_top1_agreement=Limits(0.62, None),
    min_cosine=Limits(0.82, 0.65),
)
# Healthy SmolLM2: 18.3 dB, 14.8 dB a row, gain off by 0.012, KL 0.39, ratio 1.44, top-1 0.68.
_MXFP4 = Tolerance(
    min_sqnr_db=Limits(17, 15),
    min_row_sqnr_db=Limits(11, 8),
    max_gain_error=Limits(0.03, 0.05),
    max_kl_mean=Limits(0.5, 1),
    max_perplexity_ratio=Limits(1.6, 2.2),
    min_top1_agreement=Limits(0.62, None),
    min_cosine=Limits(0.85, 0.7),
)

MXFP4_INPUTS = InputQuantization("group", group_size=fp4.MXFP4_BLOCK, codes="mxfp4")


@storable
def _reciprocal(scale: Callable[[], float]) -> float:
    return 1 / (scale() or np.nan)


def nvfp4_inputs(global_scale: Callable[[], float], inverted: bool = False) -> InputQuantization:
    scale = partial(_reciprocal, global_scale) if inverted else global_scale
    return InputQuantization("group", group_size=fp4.NVFP4_BLOCK, codes="nvfp4", static_scale=scale)


class Fp4Tensor(Tensor):
    """MXFP4, unless a subclass gives the scales another meaning."""

    block = fp4.MXFP4_BLOCK

    def __init__(self, codes: Tensor, scales: Tensor, encoding: Encoding) -> None:
        name, size = codes.name.removesuffix("_packed"), codes.stored_bytes + scales.stored_bytes
        super().__init__(name, (codes.rows, 2 * codes.cols), F32, encoding, size, codes.remote)
        self.codes = codes
        self.scales = scales

    def _factors(self) -> Array:
        return fp4.MXFP4_FACTORS

    def operands(self, start: int, stop: int) -> tuple[Array, Array, Array, int]:
        """What `fp4.dequantize` takes to decode these rows, on whichever device."""
        codes, scales = self.codes.read(start, stop), self.scales.read(start, stop)
        return codes, scales, self._factors(), self.block

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        return fp4.dequantize(*self.operands(start, stop), dtype)

    def row_errors(self, reference: Array, start: int, stop: int) -> Array:
        return fp4.row_errors(reference, *self.operands(start, stop))


class Nvfp4Tensor(Fp4Tensor):
    """Weighing it also checks what a runtime relies on, and no weight's value would show.

    Weighing has just read these scales. The check of structure would fetch each one again, all in
    one unit, and a mixture of experts has tens of thousands.
    """

    block = fp4.NVFP4_BLOCK
    fused_with: "Nvfp4Tensor | None" = None
    swizzled: Tensor | None = None

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        encoding: Encoding,
        global_scale: Callable[[], float],
        inverted: bool,
    ) -> None:
        super().__init__(codes, scales, encoding)
        self._read_global_scale = global_scale
        self._inverted = inverted

    @cached_property
    def global_scale(self) -> float:
        return self._read_global_scale()

    def _factors(self) -> Array:
        return fp4.nvfp4_factors(self.global_scale, self._inverted)

    def row_errors(self, reference: Array, start: int, stop: int) -> Array:
        if self.fused_with and self.fused_with.global_scale != self.global_scale:
            raise CheckpointError.relayed(
                FindingCode.UNSHARED_GLOBAL_SCALE,
                f"{self.name} has the global scale {self.global_scale:g} and "
                f"{self.fused_with.name} has {self.fused_with.global_scale:g}; runtimes fuse "
                "them, and keep only one",
            )
        if self.swizzled:
            self._require_same_scales(self.swizzled, start, stop)
        return super().row_errors(reference, start, stop)

    def _require_same_scales(self, swizzled: Tensor, start: int, stop: int) -> None:
        """Compares the tiles that begin in the band."""
        first, end = (swizzle.padded_shape(row, 0)[0] for row in (start, stop))
        if first == end:
            return
        expected = swizzle.swizzle(self.scales.read(first, min(end, self.rows)))
        if swizzled.read(first, end).tobytes() != expected.tobytes():
            raise CheckpointError.relayed(
                FindingCode.WRONG_SWIZZLED_SCALES,
                f"{swizzled.name} does not hold {self.scales.name}",
            )


def nvfp4_weight(
    parts: Parts,
    codes: Tensor,
    scales: Tensor,
    global_scale: Callable[[], float],
    inputs: InputQuantization | None,
    inverted: bool = False,
) -> Tensor:
    _require_scales(parts, codes, scales, fp4.NVFP4_BLOCK, (E4M3,))
    has_fp4_inputs = inputs and inputs.codes != "e4m3"
    encoding = Encoding("nvfp4", _NVFP4_WITH_INPUTS if has_fp4_inputs else _NVFP4, inputs=inputs)
    return Nvfp4Tensor(codes, scales, encoding, global_scale, inverted)


def mxfp4_weight(
    parts: Parts, codes: Tensor, scales: Tensor, inputs: InputQuantization | None
) -> Tensor:
    _require_scales(parts, codes, scales, fp4.MXFP4_BLOCK, (U8, E8M0))
    tolerance = _MXFP4
    if inputs:  # they cost about as much as the weights do
        tolerance = _MXFP4.after(_MXFP4).with_tensor_gates_of(_MXFP4)
    return Fp4Tensor(codes, scales, Encoding("mxfp4", tolerance, inputs=inputs))


def _require_scales(
    parts: Parts, codes: Tensor, scales: Tensor, block: int, dtypes: tuple[DType, ...]
) -> None:
    blocks, rest = divmod(2 * codes.cols, block)
    if rest:
        raise parts.wrong(codes, f"made of whole blocks of {block // 2} bytes")
    if scales.dtype not in dtypes or scales.shape != (codes.rows, blocks):
        raise parts.wrong(scales, f"{dtypes[0]} {[codes.rows, blocks]}, not swizzled")


def link_fused_groups(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for group in fused_groups(t for t in tensors.values() if isinstance(t, Nvfp4Tensor)):
        members = [tensor for tensor in group if isinstance(tensor, Nvfp4Tensor)]
        for member in members[1:]:
            member.fused_with = members[0]
    return tensors
