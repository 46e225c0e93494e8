"""Codes and their scales, which are two stored tensors, from one pass over a weight."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from weighbridge.checkpoint import Band, Tensor
from weighbridge.writing.engine import Stream
from weighbridge.writing.stored import StoredTensor, largest, require_finite
from weighbridge_kernels.dtypes import Array, DType

QuantizeBand = Callable[[Band], tuple[Array, Array]]
"""Gives a band's codes and its scales."""


class Slot(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int, ...]


def codes_and_scales(
    weight: Tensor,
    codes: Slot,
    scales: Slot,
    prepare: Callable[[Stream], QuantizeBand],
    block_rows: int = 1,
    band_rows: int = 1,
) -> list[StoredTensor]:
    """`scales` has a row for every `block_rows` of the weight. `prepare` may make a first pass.

    Bands start at multiples of `block_rows` and of `band_rows`.
    """
    multiple = math.lcm(block_rows, band_rows)

    def write_codes(stream: Stream) -> None:
        quantize = prepare(stream)
        kept = stream.scratch[scales.name] = np.empty(scales.shape, scales.dtype)

        def codes_of(band: Band) -> Array:
            band_codes, band_scales = quantize(band)
            first = band[0] // block_rows
            kept[first : first + len(band_scales)] = band_scales
            return band_codes

        for band in weight.bands(multiple):
            stream.submit(partial(codes_of, band))

    def write_scales(stream: Stream) -> None:
        if scales.name in stream.scratch:
            stream.then(partial(stream.scratch.pop, scales.name))
        else:  # codes of an odd size are stored after their scales
            for _, band_scales in stream.map(prepare(stream), weight.bands(multiple)):
                stream.then(band_scales.copy)

    return [StoredTensor(*codes, write_codes), StoredTensor(*scales, write_scales)]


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
