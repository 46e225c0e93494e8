"""Chooses each group's scale for the inputs that its own columns get from the source model."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import torch

from weighbridge.checkpoint import Band, Tensor
from weighbridge.rounding.moments import require_finite_inputs
from weighbridge.rounding.output import Output
from weighbridge.rounding.recording import as_rows
from weighbridge.rounding.solver import Solution, round_alone, searched_span
from weighbridge.writing.grids import Grid

# The diagonal is raised by a share of itself, and as if a few more tokens had had its mean.
_OWN_DAMPING = 0.1
_IMAGINED_TOKENS = 8


def local_moments(rows: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Returns the inputs' second moments within each group, or their diagonal for long groups."""
    if size := searched_span(grid):
        groups = rows.reshape(len(rows), -1, size).transpose(0, 1)
        return groups.mT @ groups
    return rows.square().sum(0)


def damp(moments: torch.Tensor, tokens: int) -> torch.Tensor:
    """Raises the diagonal in place, and returns it."""
    energies = moments if moments.ndim == 1 else moments.diagonal(dim1=1, dim2=2)
    floor = float(energies.mean()) * _IMAGINED_TOKENS / tokens
    return energies.mul_(1 + _OWN_DAMPING).add_(floor or 1).flatten()


class Weigher:
    def __init__(self, output: Output) -> None:
        self._output = output
        self._moments: dict[Tensor, torch.Tensor] = {}
        self._tokens: Counter[Tensor] = Counter()

    def add(self, inputs: torch.Tensor, weight: Tensor) -> None:
        if weight.name not in self._output.schemes or not inputs.numel():
            return
        rows = as_rows(inputs)
        moments = local_moments(rows, self._output.grid_of(weight))
        self._moments[weight] = moments + self._moments.get(weight, 0)
        self._tokens[weight] += len(rows)

    def round_all(self, on_weight: Callable[[], None]) -> None:
        for weight, moments in self._moments.items():
            require_finite_inputs(weight, moments)
            damp(moments, self._tokens[weight])
            solve = partial(_solve_band, self._output.grid_of(weight), moments)
            self._output.round(weight, self._tokens[weight], solve)
            on_weight()


def _solve_band(grid: Grid, moments: torch.Tensor, band: Band, values: torch.Tensor) -> Solution:
    return round_alone(values, grid, moments)
