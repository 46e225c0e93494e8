"""Makes a weight's codes and its tables, such as scales, in one pass over its bands."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from weighbridge.checkpoint import Band, Tensor
from weighbridge.writing.engine import Stream
from weighbridge.writing.stored import StoredTensor, largest, require_finite
from weighbridge_kernels.dtypes import Array, DType

QuantizeBand = Callable[[Band], tuple[Array, ...]]
"""Gives a band's codes, and then its rows of each table."""

Pieces = Iterable[Callable[[], Array]]


class Form(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]


class EncodedPart(NamedTuple):
    """A part is a stored tensor that has no name yet. Any but the codes comes in one piece."""

    dtype: DType
    shape: tuple[int, ...]
    pieces: Callable[[Stream], Pieces]

    def named(self, name: str) -> StoredTensor:
        def write(stream: Stream) -> None:
            for piece in self.pieces(stream):
                stream.then(piece)

        return StoredTensor(name, self.dtype, self.shape, write)


def number(dtype: DType, value: Callable[[Stream], Array | float]) -> EncodedPart:
    return EncodedPart(dtype, (), lambda stream: [partial(np.array, value(stream), dtype)])


class _Tables(dict[tuple[str, int], Array]):
    """These were filled as their codes were written, and are yet to be written themselves."""


def encode_in_bands(
    weight: Tensor,
    prepare: Callable[[Stream], QuantizeBand],
    forms: Sequence[Form],
    block_rows: int = 1,
    band_rows: int = 1,
    key: str | None = None,
) -> list[EncodedPart]:
    """Returns a part in each of the forms: the codes, and then the tables.

    A table has a row for every `block_rows` of the weight. Bands start at multiples of that and of
    `band_rows`. `prepare` may make a first pass. `key` tells apart weights that share a name.
    """
    name = key or weight.name

    def codes(stream: Stream) -> Iterator[Callable[[], Array]]:
        quantize = rounded_bands(stream, name, forms, block_rows) or prepare(stream)
        tables = [np.empty(shape, dtype) for dtype, shape in forms[1:]]
        stream.memory(_Tables).update({(name, n): table for n, table in enumerate(tables)})

        def codes_of(band: Band) -> Array:
            band_codes, *band_tables = quantize(band)
            for table, rows in zip(tables, band_tables, strict=True):
                table[band[0] // block_rows :][: len(rows)] = rows
            return band_codes

        for band in weight.bands(math.lcm(block_rows, band_rows)):
            yield stream.pool.submit(partial(codes_of, band))

    def table(place: int, stream: Stream) -> Pieces:
        if (name, place) not in stream.memory(_Tables):  # Codes of an odd size are stored last.
            for piece in codes(stream):
                piece()
        filled = stream.memory(_Tables).pop((name, place))
        return [lambda: filled]

    tables = (EncodedPart(*form, partial(table, place)) for place, form in enumerate(forms[1:]))
    return [EncodedPart(*forms[0], codes), *tables]


def rounded_bands(
    stream: Stream, name: str, forms: Sequence[Form], block_rows: int = 1
) -> QuantizeBand | None:
    """Gives the bands of a weight whose parts calibrated rounding has made, if it has."""
    if name not in stream.rounded:
        return None
    content, parts, offset = stream.rounded[name](), [], 0
    for dtype, shape in forms:
        parts.append(np.frombuffer(content, dtype, math.prod(shape), offset).reshape(shape))
        offset += parts[-1].nbytes

    def cut(band: Band) -> tuple[Array, ...]:
        blocks = slice(band[0] // block_rows, -(-band[1] // block_rows))
        return parts[0][slice(*band)], *(table[blocks] for table in parts[1:])

    return cut


class _Peaks(dict[str, float]):
    """Each fused group's largest magnitude is kept under its first member's name."""


def group_amax(stream: Stream, group: Sequence[Tensor]) -> float:
    """Returns the largest magnitude in a fused group, which is searched for once."""

    def band_amax(item: tuple[Tensor, Band]) -> float:
        weight, band = item
        amax = largest(weight.read(*band))
        require_finite(weight, np.array(amax))
        return amax

    peaks = stream.memory(_Peaks)
    if group[0].name not in peaks:
        bands = ((weight, band) for weight in group for band in weight.bands())
        peaks[group[0].name] = max(stream.pool.map(band_amax, bands))
    return peaks[group[0].name]
