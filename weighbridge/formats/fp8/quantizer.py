"""Turns a weight into its stored codes and scales, band by band."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from weighbridge.engine import Stream
from weighbridge.formats.stored import StoredTensor, largest, require_finite
from weighbridge.tensor import Band, Tensor
from weighbridge_kernels import fp8
from weighbridge_kernels.dtypes import E4M3, F32, Array, DType


def per_channel(weight: Tensor, limit: float, scale_name: str) -> list[StoredTensor]:
    """Codes, and float32 scales [rows, 1], from one pass over the weight."""

    def quantize(band: Band) -> tuple[Array, Array]:
        codes, scales = fp8.quantize_rows(weight.read(*band), limit)
        require_finite(weight, scales)
        return codes, scales

    def write_codes(stream: Stream) -> None:
        all_scales = stream.scratch[scale_name] = np.empty((weight.rows, 1), F32)

        def codes_of(band: Band) -> Array:
            codes, all_scales[band[0] : band[1]] = quantize(band)
            return codes

        for band in weight.bands():
            stream.submit(partial(codes_of, band))

    def write_scales(stream: Stream) -> None:
        if scale_name in stream.scratch:
            stream.then(partial(stream.scratch.pop, scale_name))
        else:  # codes of an odd size are stored after their scales
            for _, scales in stream.map(quantize, weight.bands()):
                stream.then(scales.copy)

    return [
        StoredTensor(weight.name, E4M3, weight.shape, write_codes),
        StoredTensor(scale_name, F32, (weight.rows, 1), write_scales),
    ]


def group_amax(stream: Stream, group: Sequence[Tensor]) -> float:
    """The largest magnitude in a fused group, searched for once."""

    def band_amax(item: tuple[Tensor, Band]) -> float:
        weight, band = item
        amax = largest(weight.read(*band))
        require_finite(weight, np.array(amax))
        return amax

    key = ("amax", group[0].name)
    if key not in stream.scratch:
        bands = ((weight, band) for weight in group for band in weight.bands())
        stream.scratch[key] = max(stream.map(band_amax, bands))
    return float(stream.scratch[key])


def per_tensor(
    weight: Tensor,
    group: Sequence[Tensor],
    limit: float,
    scale_name: str,
    scale_dtype: DType,
    scale_shape: tuple[int, ...],
    on_scale: Callable[[Stream, float], None] | None = None,
) -> list[StoredTensor]:
    """Codes, and the one scale that all of `group` share."""

    def scale(stream: Stream) -> Array:
        return fp8.scales_for(np.full((1, 1), group_amax(stream, group), F32), limit, scale_dtype)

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
