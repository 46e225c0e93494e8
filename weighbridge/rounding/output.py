"""Rounds a whole weight band by band, and hands on its stored parts with their yardstick."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from weighbridge.checkpoint import Band, Checkpoint, Tensor
from weighbridge.families.fusion import fused_groups
from weighbridge.quality.weights import figures_of
from weighbridge.quality.yardsticks import Yardstick, response_of
from weighbridge.rounding.solver import Solution, bands_of
from weighbridge.storage.parallel import Pool
from weighbridge.writing.engine import Stream
from weighbridge.writing.grids import Grid, Roundable
from weighbridge.writing.stored import require_finite
from weighbridge_kernels.errors import row_errors

_EXACT_DB = 200


@dataclass
class Grids:
    """This gives the grid of each weight of a source under any scheme."""

    source: Checkpoint
    pool: Pool

    @cached_property
    def _groups(self) -> dict[str, list[Tensor]]:
        groups = fused_groups(self.source.tensors.values())
        return {weight.name: group for group in groups for weight in group}

    @cached_property
    def _stream(self) -> Stream:
        return Stream(self.pool, {})

    def of(self, weight: Tensor, scheme: Roundable) -> Grid:
        return scheme.grid(weight, self._groups[weight.name], self._stream)


@dataclass
class Output:
    grids: Grids
    schemes: Mapping[str, Roundable]
    device: torch.device
    add: Callable[[str, bytes, Yardstick, int], None]
    """This takes a weight's name, its parts end to end, its yardstick and its count of tokens."""

    def grid_of(self, weight: Tensor) -> Grid:
        return self.grids.of(weight, self.schemes[weight.name])

    def round(
        self, weight: Tensor, tokens: int, solve: Callable[[Band, torch.Tensor], Solution]
    ) -> list[torch.Tensor]:
        """Returns the rounded values, in bands."""
        parts, sums, bands = [], [], []
        response = energy = noise = signal = 0.0
        for band, values in bands_of(weight, self.device):
            made = solve(band, values)
            require_finite(weight, made.scales)
            parts.append(self.schemes[weight.name].pack(made.codes, made.scales, made.zeros))
            rounded = made.values.cpu().numpy()
            sums.append(row_errors(values.cpu().numpy(), rounded))
            response += response_of(rounded, band[0])
            energy += float(made.values.norm()) ** 2
            noise, signal = noise + made.noise, signal + made.signal
            bands.append(made.values)
        sqnr, row_sqnr, gain = figures_of(weight, np.concatenate(sums))
        yardstick = Yardstick(
            response=response,
            norm=math.sqrt(energy),
            sqnr_db=min(max(sqnr, -_EXACT_DB), _EXACT_DB),
            row_sqnr_db=min(max(row_sqnr, -_EXACT_DB), _EXACT_DB),
            gain_error=abs(gain - 1),
            output_error=math.sqrt(noise / signal) if signal else 0,
        )
        content = b"".join(band.tobytes() for part in zip(*parts, strict=True) for band in part)
        self.add(weight.name, content, yardstick, tokens)
        return bands
