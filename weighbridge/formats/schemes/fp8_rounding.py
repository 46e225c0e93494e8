"""Turns a weight into its stored codes and scales, band by band."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from weighbridge.checkpoint import Band, Tensor
from weighbridge.formats.schemes.fp8_requantizing import unbiased_limit
from weighbridge.writing.banded import Slot, codes_and_scales, group_amax
from weighbridge.writing.engine import Stream
from weighbridge.writing.stored import StoredTensor, require_finite
from weighbridge_kernels import floats, fp8
from weighbridge_kernels.blocks import Block, grid_shape
from weighbridge_kernels.dtypes import E4M3, F32, Array, DType

BLOCK = (128, 128)


def scales_for(amax: Array, limit: float, dtype: DType, power_of_two: bool) -> Array:
    """A power of two is rounded up, so that it clips nothing."""
    if not power_of_two:
        return fp8.scales_for(amax, limit, dtype)
    mantissas, exponents = np.frexp(fp8.scales_for(amax, limit, F32))
    rounded: Array = np.ldexp(np.float32(1), exponents - (mantissas == 0.5))
    return rounded.astype(dtype)


def quantize_blocks(
    weight: Tensor, band: Band, block: Block, limit: float, power_of_two: bool = False
) -> tuple[Array, Array]:
    """Codes and float32 scales of a band that starts at the edge of a block."""
    values = weight.read(*band)
    if not power_of_two:
        codes, scales = fp8.quantize_blocks(values, block, limit)
        require_finite(weight, scales)
        return codes, scales
    amax = floats.amax(values, block)
    require_finite(weight, amax)
    scales = scales_for(amax, limit, F32, power_of_two)
    return fp8.quantize(values, scales, block), scales


def per_block(
    weight: Tensor, limit: float, scale_name: str, power_of_two: bool = False, block: Block = BLOCK
) -> list[StoredTensor]:
    """Codes, unpadded, and a float32 scale for each block; those on the edges may be partial."""

    def prepare(stream: Stream) -> Callable[[Band], tuple[Array, Array]]:
        largest = limit if power_of_two else unbiased_limit(weight, block, limit)
        return lambda band: quantize_blocks(weight, band, block, largest, power_of_two)

    return codes_and_scales(
        weight,
        Slot(weight.name, E4M3, weight.shape),
        Slot(scale_name, F32, grid_shape(weight.shape, block)),
        prepare,
        block_rows=block[0],
    )


def per_channel(
    weight: Tensor, limit: float, scale_name: str, power_of_two: bool = False
) -> list[StoredTensor]:
    """Codes, and float32 scales [rows, 1]."""
    if power_of_two:
        return per_block(weight, limit, scale_name, power_of_two, (1, weight.cols))

    def quantize(largest: float, band: Band) -> tuple[Array, Array]:
        codes, scales = fp8.quantize_rows(weight.read(*band), largest)
        require_finite(weight, scales)
        return codes, scales

    return codes_and_scales(
        weight,
        Slot(weight.name, E4M3, weight.shape),
        Slot(scale_name, F32, (weight.rows, 1)),
        lambda stream: partial(quantize, unbiased_limit(weight, (1, weight.cols), limit)),
    )


def per_tensor(
    weight: Tensor,
    group: Sequence[Tensor],
    limit: float,
    scale_name: str,
    scale_dtype: DType,
    scale_shape: tuple[int, ...],
    on_scale: Callable[[Stream, float], None] | None = None,
    power_of_two: bool = False,
) -> list[StoredTensor]:
    """Codes, and the one scale that all of `group` share."""

    def scale(stream: Stream) -> Array:
        peak, first = group_amax(stream, group), group[0]
        largest = (
            limit if power_of_two else unbiased_limit(first, (first.rows, first.cols), limit, peak)
        )
        return scales_for(np.full((1, 1), peak, F32), largest, scale_dtype, power_of_two)

    def quantize(band: Band, stored_scale: Array) -> Array:
        return fp8.quantize(weight.read(*band), stored_scale, (weight.rows, weight.cols))

    def write_codes(stream: Stream) -> None:
        stored_scale = scale(stream).astype(F32)
        for band in weight.bands():
            stream.submit(partial(quantize, band, stored_scale))

    def write_scale(stream: Stream) -> None:
        value = scale(stream)
        stream.then(lambda: value)
        if on_scale:
            on_scale(stream, float(value[0, 0]))

    return [
        StoredTensor(weight.name, E4M3, weight.shape, write_codes),
        StoredTensor(scale_name, scale_dtype, scale_shape, write_scale),
    ]
