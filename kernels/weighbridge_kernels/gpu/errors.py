"""The sums from which SQNR and gain follow. They are added in float64, which no row overflows."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from weighbridge_kernels.gpu.elements import load_floats
from weighbridge_kernels.gpu.launch import FLOATS, Value, ceil_div, jit, launch, require

_ROWS = tl.constexpr(4)
_COLS = tl.constexpr(256)


def row_errors(reference: torch.Tensor, candidate: torch.Tensor) -> torch.Tensor:
    return error_sums(reference, require("candidate", candidate, FLOATS), _loaded, candidate)


def error_sums(
    reference: torch.Tensor, shape: Sequence[int], decode: Any, stored: Any
) -> torch.Tensor:
    """`decode(stored, row, col, offsets, inside)` gives a tile of the candidate, zero outside."""
    rows, cols = require("reference", reference, FLOATS, shape)
    sums = reference.new_zeros((rows, 3), dtype=torch.float64)
    programs = ceil_div(rows, _ROWS.value) if cols else 0
    launch(_error_sums_kernel, programs, reference, stored, sums, rows, cols, DECODE=decode)
    return sums


@jit
def _loaded(stored: Value, row: Value, col: Value, offsets: Value, inside: Value) -> Value:
    return load_floats(stored + offsets, inside)


@jit
def _error_sums_kernel(
    reference: Value, stored: Value, sums: Value, rows: Value, cols: Value, DECODE: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    signal = tl.zeros((_ROWS, _COLS), tl.float64)
    noise, product = signal, signal
    left = tl.zeros((), tl.int64)
    while left < cols:
        col = left + tl.arange(0, _COLS)[None, :]
        offsets, inside = row * cols + col, (row < rows) & (col < cols)
        expected = load_floats(reference + offsets, inside).to(tl.float64)
        found = DECODE(stored, row, col, offsets, inside).to(tl.float64)
        signal += expected * expected
        noise += (expected - found) * (expected - found)
        product += expected * found
        left += _COLS
    tl.store(sums + 3 * row, tl.sum(signal, 1, keep_dims=True), row < rows)
    tl.store(sums + 3 * row + 1, tl.sum(noise, 1, keep_dims=True), row < rows)
    tl.store(sums + 3 * row + 2, tl.sum(product, 1, keep_dims=True), row < rows)
