"""Sums what a layer's inputs and its aims have in common, and solves for its weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from weighbridge.checkpoint import Band, Tensor
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.families.roles import module_of
from weighbridge.rounding.output import Output
from weighbridge.rounding.solver import Factor, Solution, bands_of, factorize, round_together
from weighbridge.runner.products import add_outer_products, product
from weighbridge.writing.grids import Grid

DRIFT_SHARE = 0.75
"""So much of the earlier layers' error is made up for. All of it would overfit the text."""

# The moments' diagonal is raised by a share of itself, which grows where tokens are few, and by
# a share of its median. The first stands for chance, and the second for text of other kinds.
_OWN_DAMPING = 0.1
_MEDIAN_DAMPING = 1.5
_LEAST_DAMPING = 1e-5
_MIRRORED_ROWS = 512


def require_finite_inputs(weight: Tensor, sums: torch.Tensor) -> None:
    if not sums.isfinite().all():
        raise CheckpointError(
            ErrorCode.NON_FINITE_ACTIVATION,
            f"the input of {module_of(weight.name)} holds NaN or Inf; the source is broken at or "
            "before this layer, so export it again",
        )


@dataclass
class Moments:
    """These belong to layers that share an input. Y is the rounded model's, and X the source's."""

    weights: Sequence[Tensor]
    device: torch.device
    tokens: int = 0
    _own: torch.Tensor = field(init=False)
    """This is the lower half of Y^T Y."""

    _drift: torch.Tensor | None = None
    """This is (X - Y)^T Y."""

    _aims: torch.Tensor | None = None
    """This is A^T Y, where A is what would bring the residual stream to the source's."""

    def __post_init__(self) -> None:
        self._own = self._zeros(self.weights[0].cols)

    def _zeros(self, rows: int) -> torch.Tensor:
        return torch.zeros(rows, self.weights[0].cols, device=self.device)

    def add(
        self,
        inputs: torch.Tensor,
        drift: torch.Tensor | None = None,
        aims: torch.Tensor | None = None,
    ) -> None:
        self.tokens += len(inputs)
        add_outer_products(self._own, inputs, inputs, may_be_rough=True)
        if drift is not None:
            self._drift = self._zeros(inputs.shape[1]) if self._drift is None else self._drift
            add_outer_products(self._drift, drift, inputs, may_be_rough=True)
        if aims is not None:
            self._aims = self._zeros(aims.shape[1]) if self._aims is None else self._aims
            add_outer_products(self._aims, aims, inputs, may_be_rough=True)

    def mirrored(self) -> torch.Tensor:
        """Returns Y^T Y, after filling in its upper half."""
        own = self._own
        for top in range(0, len(own), _MIRRORED_ROWS):
            rows = slice(top, top + _MIRRORED_ROWS)
            corner = own[rows, rows].tril()
            own[rows, rows] = corner + corner.tril(-1).T
            own[:top, rows] = own[rows, :top].T
        return own

    def solve(
        self, output: Output, pooled: torch.Tensor | None = None
    ) -> dict[str, list[torch.Tensor]]:
        """Rounds the weights, and spends the moments. `pooled` has those of a layer's experts."""
        own, first = self.mirrored(), self.weights[0]
        require_finite_inputs(first, own.diagonal())
        if self._aims is not None:
            for band, values in bands_of(first, self.device):
                self._aims[slice(*band)] -= product(values, own)
        self._damp(pooled)
        grids = [output.grid_of(weight) for weight in self.weights]
        # The last factor overwrites the moments. Layers that share an input seldom need two.
        by_block = {grid.block: grid for grid in grids}
        factors = {
            block: factorize(own if number == len(by_block) else own.clone(), grid)
            for number, (block, grid) in enumerate(by_block.items(), 1)
        }
        del own, self._own
        return {
            weight.name: output.round(
                weight, self.tokens, partial(self._solve_band, grid, factors[grid.block])
            )
            for weight, grid in zip(self.weights, grids, strict=True)
        }

    def _damp(self, pooled: torch.Tensor | None) -> None:
        own = self._own
        energies, scarcity = own.diagonal().clone(), len(own) / self.tokens
        if pooled is not None and pooled.trace() > 0:
            own.add_(pooled, alpha=scarcity * float(energies.sum() / pooled.trace()))
            energies, scarcity = own.diagonal().clone(), 0
        # With this floor, a column that was always zero is rounded plainly.
        floor = _MEDIAN_DAMPING * energies.median() + _LEAST_DAMPING * energies.mean()
        own.diagonal().add_(max(_OWN_DAMPING, scarcity) * energies + (floor if floor > 0 else 1))

    def _solve_band(self, grid: Grid, factor: Factor, band: Band, values: torch.Tensor) -> Solution:
        correction = None
        if self._aims is not None:
            correction = DRIFT_SHARE * self._aims[slice(*band)]
        elif self._drift is not None:
            correction = DRIFT_SHARE * product(values, self._drift)
        return round_together(values, grid, factor, correction)
