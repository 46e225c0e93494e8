"""Chooses one weight's scales and codes on any grid.

The loss is |(aim - rounded) R|^2, where R R^T holds the second moments of the layer's inputs and R
is upper triangular. So each column can make up for the errors of those before it, as in GPTQ.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from weighbridge.checkpoint import Band, Tensor
from weighbridge.torch.arrays import to_torch
from weighbridge.writing.grids import Grid
from weighbridge.writing.stored import read_finite
from weighbridge_kernels import rounding
from weighbridge_kernels.dtypes import F32, Array

_BAND_ELEMENTS = 1 << 23
_SPAN = 64


class Solution(NamedTuple):
    values: torch.Tensor
    codes: Array
    scales: Array
    zeros: Array | None
    """These three hold values of the grid, in the weight's own order."""

    noise: float
    signal: float
    """These are the energies of the output's error and of the output."""


class Factor(NamedTuple):
    """A factor is R for the columns in the order in which they are rounded."""

    order: torch.Tensor
    feedback: torch.Tensor
    """Row j has R's column j, divided by its diagonal entry."""

    diagonal: torch.Tensor
    energies: torch.Tensor
    """This is the moments' own diagonal, in the weight's order."""


def bands_of(weight: Tensor, device: torch.device) -> Iterator[tuple[Band, torch.Tensor]]:
    """Yields the weight's rows in bands that cut no format's blocks."""
    step = max(1, _BAND_ELEMENTS // weight.cols // 128) * 128
    for top in range(0, weight.rows, step):
        band = top, min(top + step, weight.rows)
        yield band, to_torch(read_finite(weight, band, F32)).to(device)


def factorize(moments: torch.Tensor, grid: Grid) -> Factor:
    """Takes moments that are positive definite, and overwrites them."""
    energies = moments.diagonal().clone()
    if size := searched_span(grid):
        # A group's scale is chosen as it is rounded, so its columns have to follow each other.
        groups = energies.view(-1, size)
        starts = torch.arange(0, len(energies), size, device=moments.device)
        within = groups.argsort(dim=1, descending=True, stable=True) + starts[:, None]
        order = within[groups.sum(1).argsort(descending=True, stable=True)].flatten()
    else:
        order = energies.argsort(descending=True, stable=True)
    # R is Cholesky's factor for the opposite order, turned by half a circle.
    backwards = order.flip(0)
    torch.index_select(moments.index_select(0, backwards), 1, backwards, out=moments)
    moments.copy_(torch.linalg.cholesky(moments, upper=True))
    feedback = moments.flip(0, 1)
    diagonal = feedback.diagonal().clone()
    return Factor(order, feedback.div_(diagonal[:, None]), diagonal, energies)


def searched_span(grid: Grid) -> int | None:
    """Returns the size of the grid's groups, if one span of the kernels holds a scale's weights."""
    rows, cols = grid.block
    return cols if rows == 1 and cols <= rounding.MAX_SPAN else None


def round_alone(values: torch.Tensor, grid: Grid, moments: torch.Tensor | None) -> Solution:
    """Gives each weight its nearest code, under the scales that suit the inputs best.

    `moments` has the diagonal of theirs, or its blocks [groups, size, size] for `searched_span`.
    """
    columns, threads = _host(values.T / grid.unit), torch.get_num_threads()
    moments = values.new_ones(len(columns)) if moments is None else moments
    if moments.ndim == 1:
        scales, zeros = _search_ahead(columns, _host(moments), grid)
    else:
        transposed = torch.linalg.cholesky(moments.flip(1, 2), upper=True).flip(1, 2)
        diagonal = transposed.diagonal(dim1=1, dim2=2)
        links, importance = (
            (transposed / diagonal[..., None]).flatten(0, 1),
            diagonal.square().flatten(),
        )
        scales, zeros = _search(
            columns, grid.block[1], _host(importance), _host(links), grid, keeps_nearest=True
        )
    groups = np.arange(len(columns)) // grid.block[1]
    steps = rounding.round_columns(columns, None, groups, scales, zeros, grid.codes, threads)
    made = _solution(torch.from_numpy(steps), scales, zeros, grid, values.device)
    sample = _sample_of(len(values))
    noise, signal = (
        energy_of(each, moments) for each in (values[sample] - made.values[sample], values[sample])
    )
    return made._replace(noise=noise, signal=signal)


def _sample_of(rows: int) -> slice:
    """Some of the rows tell an output's energy well enough."""
    return slice(None, None, max(1, rows // 128))


def energy_of(rows: torch.Tensor, moments: torch.Tensor) -> float:
    """Returns the energy of these rows' outputs, under moments as `round_alone` takes them."""
    if moments.ndim == 1:
        return float(rows.square().sum(0) @ moments)
    groups = rows.view(len(rows), *moments.shape[:2]).transpose(0, 1)
    return float((groups @ moments * groups).sum())


def round_together(
    values: torch.Tensor, grid: Grid, factor: Factor, correction: torch.Tensor | None
) -> Solution:
    """Rounds towards `values + correction (R R^T)^-1`, with each column's error fed forward."""
    order, feedback, diagonal, energies = factor
    columns, threads = values.T.contiguous()[order].div_(grid.unit), torch.get_num_threads()
    offsets = torch.zeros_like(columns)
    if correction is not None:
        solved = _solve_unit(
            feedback.T, correction.T.contiguous()[order].div_(grid.unit), upper=True
        )
        offsets = solved / diagonal.square()[:, None]
    importance, groups = _host(diagonal.square()), _host(order // grid.block[1])
    size = searched_span(grid)
    if size:
        scales = np.empty((len(columns) // size, len(values)), F32)
        zeros = np.empty_like(scales) if grid.has_zeros else None
    else:
        aims, back = columns + _solve_unit(feedback, offsets), order.argsort()
        scales, zeros = _search_ahead(_host(aims[back]), _host(energies), grid)
    errors, steps, noise = torch.empty_like(columns), torch.empty(columns.shape), 0.0
    for start in range(0, len(columns), size or _SPAN):
        span = slice(start, start + (size or _SPAN))
        inner = feedback[span, span]
        carried = torch.addmm(offsets[span], feedback[span, :start], errors[:start])
        # The span's columns would take these values if none of them had to be rounded.
        aims = columns[span] + _solve_unit(inner, carried)
        inputs, links = _host(aims), _host(inner)
        if size:
            found = _search(inputs, size, importance[span], links, grid)
            scales[groups[start]] = found[0][0]
            if zeros is not None and found[1] is not None:
                zeros[groups[start]] = found[1][0]
        chosen = rounding.round_columns(
            inputs, links, groups[span], scales, zeros, grid.codes, threads
        )
        steps[order[span].cpu()] = torch.from_numpy(chosen)
        rounded = torch.from_numpy(chosen * scales[groups[span]]).to(values.device)
        torch.sub(columns[span], rounded, out=errors[span])
        noise += float((inner @ (aims - rounded)).square().sum(1) @ diagonal[span].square())
    sample = columns[:, _sample_of(len(values))]
    signal = (
        float((feedback @ sample).square().sum(1) @ diagonal.square())
        * len(values)
        / sample.shape[1]
    )
    made = _solution(steps, scales, zeros, grid, values.device)
    return made._replace(noise=noise * grid.unit**2, signal=signal * grid.unit**2)


def _solve_unit(triangle: torch.Tensor, sides: torch.Tensor, upper: bool = False) -> torch.Tensor:
    # Solved from the right, the result keeps its rows contiguous.
    options = {"upper": not upper, "left": False, "unitriangular": True}
    solved: torch.Tensor = torch.linalg.solve_triangular(triangle.T, sides.T, **options).T
    return solved


def _host(values: torch.Tensor) -> Array:
    return values.contiguous().cpu().numpy()


def _search(
    columns: Array,
    size: int,
    importance: Array,
    feedback: Array | None,
    grid: Grid,
    keeps_nearest: bool = False,
) -> tuple[Array, Array | None]:
    formats = keeps_nearest, np.array(grid.factors, F32), grid.codes, grid.scales, grid.has_zeros
    return rounding.search_scales(
        columns, size, importance, feedback, *formats, torch.get_num_threads()
    )


def _search_ahead(columns: Array, importance: Array, grid: Grid) -> tuple[Array, Array | None]:
    """Returns the scales and zeros [groups, rows] that suit the nearest codes."""
    (height, width), (cols, rows) = grid.block, columns.shape
    if height == 1:
        return _search(columns, width, importance, None, grid)
    # Each block becomes one long group.
    padded = functional.pad(torch.from_numpy(columns), (0, -rows % height, 0, -cols % width))
    blocks = padded.view(len(padded), -1, height).mT.reshape(len(padded) * height, -1)
    spread = np.pad(importance, (0, -cols % width)).repeat(height)
    scales, _ = _search(_host(blocks), width * height, spread, None, grid)
    return np.ascontiguousarray(scales.repeat(height, axis=1)[:, :rows]), None


def _solution(
    steps: torch.Tensor, scales: Array, zeros: Array | None, grid: Grid, device: torch.device
) -> Solution:
    """Takes the steps and the tables column by column, as the kernels have them."""
    height, width = grid.block
    codes = steps.T.contiguous()

    def spread(table: Array) -> torch.Tensor:
        return torch.from_numpy(table).T.repeat_interleave(width, dim=1)[:, : codes.shape[1]]

    values = (codes * spread(scales * np.float32(grid.unit))).to(device)
    if zeros is not None:
        codes, zeros = codes + spread(zeros), np.ascontiguousarray(zeros.T)
    return Solution(values, codes.numpy(), np.ascontiguousarray(scales.T[::height]), zeros, 0, 0)
