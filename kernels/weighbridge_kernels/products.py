"""The matrix products of a model that runs on the CPU, in float32.

An output's bits depend on its own row of inputs alone, and not on the batch or the threads.
A product that `may_be_rough` rounds its operands to bfloat16 where the CPU and the batch's size
make that faster.
"""

import math
from typing import NamedTuple

import numpy as np

from weighbridge_kernels import _native
from weighbridge_kernels.dtypes import E4M3, F32, Array, DType, native_view

STRIP_ROWS = 64
"""A weight is packed in runs of rows that start at multiples of this."""

_PANEL_ROWS = 16
_CACHE_LINE = 64


class Packed(NamedTuple):
    """A packed weight keeps its type, in the order in which a product reads it."""

    panels: Array
    scales: Array | None
    """E4M3 codes have a scale for each row."""

    rows: int

    @classmethod
    def empty(cls, rows: int, cols: int, dtype: DType) -> "Packed":
        count = _panels_for(rows)
        scales = np.zeros((count * _PANEL_ROWS, 1), F32) if dtype == E4M3 else None
        return cls(native_view(aligned_empty((count, cols * _PANEL_ROWS), dtype)), scales, rows)

    def fill(self, start: int, values: Array, scales: Array | None = None) -> None:
        """Stores the rows from `start` on. Only the last run may end inside a strip."""
        stop = start + len(values)
        if start % STRIP_ROWS or stop > self.rows or (stop % STRIP_ROWS and stop < self.rows):
            raise ValueError(f"rows {start} to {stop} are not whole strips of {self.rows} rows")
        if (scales is None) != (self.scales is None):
            raise ValueError("scales: expected for E4M3 codes, and for nothing else")
        panels = self.panels[_panels_for(start) : _panels_for(stop)]
        _native.products_pack(native_view(values), panels)
        if self.scales is not None:
            self.scales[start:stop] = scales


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """Returns an array that starts at a cache line, so that no vector of it straddles two."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE)


def _panels_for(rows: int) -> int:
    return -(-rows // STRIP_ROWS) * STRIP_ROWS // _PANEL_ROWS


def multiply(
    inputs: Array, weight: Packed, outputs: Array, threads: int = 1, may_be_rough: bool = False
) -> None:
    """Writes `inputs @ weight.T` to `outputs`."""
    if outputs.shape[1:] != (weight.rows,):
        raise ValueError(f"outputs: expected {weight.rows} columns, found shape {outputs.shape}")
    _native.products_multiply(inputs, weight.panels, weight.scales, may_be_rough, threads, outputs)


def add_outer_products(
    left: Array,
    right: Array,
    sums: Array,
    lower_half: bool = False,
    threads: int = 1,
    may_be_rough: bool = False,
) -> None:
    """Adds `left.T @ right` to `sums`. With `lower_half`, what is above the diagonal is no use."""
    _native.products_add_outer_products(left, right, lower_half, may_be_rough, threads, sums)


def attend(
    queries: Array, keys: Array, values: Array, scale: float, outputs: Array, threads: int = 1
) -> None:
    """Writes causal attention to `outputs`. Neighbouring heads may share keys and values.

    All four are [batch, heads, tokens, width], with any strides but the last.
    """
    _native.products_attend(queries, keys, values, scale, threads, outputs)
