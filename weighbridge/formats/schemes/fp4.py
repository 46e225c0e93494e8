"""NVFP4 and MXFP4: E2M1 codes, two a byte, with a one-byte scale for each block of a row."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from weighbridge.checkpoint import Band, Tensor
from weighbridge.checkpoint.encoding import (
    Activations,
    Encoding,
    InputQuantization,
    Limits,
    Tolerance,
)
from weighbridge.formats.schemes.fp4_tensors import (
    Fp4Tensor,
    Nvfp4Tensor,
    as_nvfp4,
    fp4_in,
    is_mxfp4,
    shared_global_scale,
)
from weighbridge.formats.schemes.integers.codes import pack_across
from weighbridge.formats.schemes.scheme import (
    Part,
    Scheme,
    calibrated,
    require_whole_blocks,
)
from weighbridge.storage.storable import storable
from weighbridge.writing.banded import (
    EncodedPart,
    Form,
    QuantizeBand,
    encode_in_bands,
    group_amax,
    number,
    rounded_bands,
)
from weighbridge.writing.engine import Stream
from weighbridge.writing.grids import Grid, factors_between
from weighbridge.writing.stored import non_finite
from weighbridge_kernels import fp4
from weighbridge_kernels.blocks import Block
from weighbridge_kernels.dtypes import E4M3, E8M0, F32, U8, Array, DType
from weighbridge_kernels.fp8 import E4M3_MAX
from weighbridge_kernels.rounding import Numbers

NVFP4_TOLERANCE = Tolerance(
    min_sqnr_db=Limits(19, 17),
    min_row_sqnr_db=Limits(13, 10),
    max_kl_mean=Limits(0.25, 0.5),
    max_perplexity_ratio=Limits(1.25, 1.6),
    min_top1_agreement=Limits(0.72, None),
    min_cosine=Limits(0.9, 0.8),
)
NVFP4_TOLERANCE_WITH_INPUTS = replace(
    NVFP4_TOLERANCE,
    max_kl_mean=Limits(0.45, 0.9),
    max_perplexity_ratio=Limits(1.5, 2),
    min_top1_agreement=Limits(0.62, None),
    min_cosine=Limits(0.82, 0.65),
)
# Healthy SmolLM2: 18.3 dB, 14.8 dB a row, gain off by 0.012, KL 0.39, ratio 1.44, top-1 0.68.
MXFP4_TOLERANCE = Tolerance(
    min_sqnr_db=Limits(17, 15),
    min_row_sqnr_db=Limits(11, 8),
    max_gain_error=Limits(0.03, 0.05),
    max_kl_mean=Limits(0.5, 1),
    max_perplexity_ratio=Limits(1.6, 2.2),
    min_top1_agreement=Limits(0.62, None),
    min_cosine=Limits(0.85, 0.7),
)
_E8M0_NAN = 255
_E2M1 = Numbers(1, 0.5, -fp4.E2M1_MAX, fp4.E2M1_MAX)
_E2M1_CODES = np.array([0, 1, 2, 3, 4, 0, 5, 0, 6, 0, 0, 0, 7], U8)  # by twice the magnitude

MXFP4_INPUTS = InputQuantization("group", group_size=fp4.MXFP4_BLOCK, codes="mxfp4")


@storable
def _reciprocal(scale: Callable[[], float]) -> float:
    return 1 / (scale() or np.nan)


def nvfp4_inputs(global_scale: Callable[[], float], inverted: bool = False) -> InputQuantization:
    scale = partial(_reciprocal, global_scale) if inverted else global_scale
    return InputQuantization("group", group_size=fp4.NVFP4_BLOCK, codes="nvfp4", static_scale=scale)


@dataclass(frozen=True)
class Mxfp4(Scheme):
    name = "mxfp4"

    @property
    def parts(self) -> tuple[Part, ...]:
        return "codes", "scales"

    @property
    def block(self) -> Block:
        return 1, fp4.MXFP4_BLOCK

    def keeps(self, weight: Tensor) -> bool:
        return is_mxfp4(weight)

    def encode(self, weight: Tensor, group: Sequence[Tensor]) -> dict[Part, EncodedPart]:
        held = fp4_in(weight) if self.keeps(weight) else None

        def quantize(band: Band) -> tuple[Array, Array]:
            codes, scales = held.read(band) if held else fp4.quantize_mxfp4(weight.read(*band))
            if scales.max() == _E8M0_NAN:
                raise non_finite(weight)
            return codes, scales

        return _encode_blocks(weight, fp4.MXFP4_BLOCK, U8, lambda stream: quantize)

    def grid(self, weight: Tensor, group: Sequence[Tensor], stream: Stream) -> Grid:
        return Grid(_E2M1, Numbers(0, 2.0**-126, 0, 2.0**100), self.block, (1, 0.5, 2))

    def pack(self, codes: Array, scales: Array, zeros: Array | None) -> tuple[Array, ...]:
        return _pack_e2m1(codes), scales.astype(E8M0).view(U8)

    def decode(
        self, name: str, parts: Mapping[Part, Tensor], inputs: InputQuantization | None
    ) -> Tensor:
        # Inputs in 4 bits cost about as much as the weights do.
        is_twice = inputs and inputs.codes != "e4m3"
        tolerance = (
            MXFP4_TOLERANCE.after(MXFP4_TOLERANCE).with_tensor_gates_of(MXFP4_TOLERANCE)
            if is_twice
            else MXFP4_TOLERANCE
        )
        return Fp4Tensor(name, parts, Encoding(self.name, tolerance, inputs=inputs))


@dataclass(frozen=True)
class Nvfp4(Scheme):
    name = "nvfp4"
    largest_codes = (fp4.NVFP4_MAX,)

    is_inverted: bool = False
    """Values are divided by the global scales, and not multiplied."""
    # The rest matter only for writing.
    scale_search: bool = True
    has_static_inputs: bool = False

    @property
    def parts(self) -> tuple[Part, ...]:
        return "codes", "scales", "global_scale"

    @property
    def block(self) -> Block:
        return 1, fp4.NVFP4_BLOCK

    @property
    def activations(self) -> Activations:
        return "static" if self.has_static_inputs else "none"

    def copies(self, weight: Tensor) -> bool:
        return fp4_in(weight) is not None

    def quantizer(self, weight: Tensor, group: Sequence[Tensor], stream: Stream) -> QuantizeBand:
        if chosen := rounded_bands(stream, weight.name, _forms(weight, fp4.NVFP4_BLOCK, E4M3)):
            return chosen
        # This also refuses NaN, which would otherwise be copied.
        global_scale, held = _global_scale(group, stream), fp4_in(weight)
        if held and all(map(is_mxfp4, group)):
            return partial(as_nvfp4, weight, held, global_scale)
        if held and shared_global_scale(group):
            return lambda band: ((parts := held.read(band))[0], parts[1].view(E4M3))
        return lambda band: fp4.quantize_nvfp4(weight.read(*band), global_scale, self.scale_search)

    def encode(self, weight: Tensor, group: Sequence[Tensor]) -> dict[Part, EncodedPart]:
        parts = _encode_blocks(
            weight, fp4.NVFP4_BLOCK, E4M3, partial(self.quantizer, weight, group)
        )
        parts["global_scale"] = number(F32, partial(self._stored_global, group))
        if self.has_static_inputs:
            parts["input_scale"] = calibrated(F32, [member.name for member in group], self._global)
        return parts

    def grid(self, weight: Tensor, group: Sequence[Tensor], stream: Stream) -> Grid:
        factors = factors_between(0.4, 3.6, 40) if self.scale_search else (1,)
        unit = _global_scale(group, stream)
        return Grid(_E2M1, Numbers(3, 2.0**-9, 0, E4M3_MAX), self.block, factors, unit=unit)

    def pack(self, codes: Array, scales: Array, zeros: Array | None) -> tuple[Array, ...]:
        return _pack_e2m1(codes), scales.astype(E4M3)

    def _stored_global(self, group: Sequence[Tensor], stream: Stream) -> float:
        if source := shared_global_scale(group):
            is_alike = source.is_inverted == self.is_inverted
            return source.global_scale if is_alike else 1 / source.global_scale
        if all(map(is_mxfp4, group)):
            return float(_global_scale(group, stream) ** (-1 if self.is_inverted else 1))
        return self._global(group_amax(stream, group))

    def _global(self, amax: float) -> float:
        scale = fp4.global_scale_for(amax)
        if not self.is_inverted:
            return scale
        if amax == 0 or scale == fp4.SMALLEST_GLOBAL_SCALE:
            return 1 / scale
        # The operations come in the order of compressed-tensors', which gives its bytes.
        return float(1 / np.float32(amax) * np.float32(fp4.NVFP4_MAX))

    def decode(
        self, name: str, parts: Mapping[Part, Tensor], inputs: InputQuantization | None
    ) -> Tensor:
        tolerance = (
            NVFP4_TOLERANCE_WITH_INPUTS if inputs and inputs.codes != "e4m3" else NVFP4_TOLERANCE
        )
        encoding = Encoding(self.name, tolerance, True, inputs, self.largest_codes)
        return Nvfp4Tensor(name, parts, encoding, self.is_inverted)


def _global_scale(group: Sequence[Tensor], stream: Stream) -> float:
    """Returns what multiplies the group's block scales."""
    amax = group_amax(stream, group)
    if not amax or not all(map(is_mxfp4, group)):
        return fp4.global_scale_for(amax)
    # The largest weight, as a rule 4 or 6 times its block's scale, leaves that scale at 128 or so.
    return max(2.0 ** (math.frexp(amax)[1] - 10), fp4.SMALLEST_GLOBAL_SCALE)


def _pack_e2m1(values: Array) -> Array:
    magnitudes = _E2M1_CODES.take((np.abs(values) * 2).astype(U8))
    return pack_across(magnitudes | (values < 0).view(U8) << 3)


def _forms(weight: Tensor, block: int, scale_dtype: DType) -> tuple[Form, Form]:
    rows, cols = weight.shape
    return Form(U8, (rows, cols // 2)), Form(scale_dtype, (rows, cols // block))


def _encode_blocks(
    weight: Tensor, block: int, scale_dtype: DType, prepare: Callable[[Stream], QuantizeBand]
) -> dict[Part, EncodedPart]:
    require_whole_blocks(weight, block, "use `fp8`")
    codes, scales = encode_in_bands(weight, prepare, _forms(weight, block, scale_dtype))
    return {"codes": codes, "scales": scales}
