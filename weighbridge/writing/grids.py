"""What a number format leaves for calibrated rounding to choose."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol

from weighbridge.checkpoint import Tensor
from weighbridge.writing.engine import Stream
from weighbridge_kernels.blocks import Block
from weighbridge_kernels.dtypes import Array
from weighbridge_kernels.rounding import Numbers


@dataclass(frozen=True)
class Grid:
    """A weight's values are `unit * scale * (code - zero)`, with a scale for each block."""

    codes: Numbers
    scales: Numbers
    block: Block
    factors: tuple[float, ...]
    """The scales that are tried are these multiples of the one that just spans a block."""

    has_zeros: bool = False
    unit: float = 1


@cache
def factors_between(least: float, most: float, count: int) -> tuple[float, ...]:
    """Returns factors in equal ratios. Those nearest to 1 come first, and so win a tie."""
    factors = (least * (most / least) ** (step / (count - 1)) for step in range(count))
    return tuple(sorted(factors, key=lambda factor: abs(factor - 1)))


class Roundable(Protocol):
    def grid(self, weight: Tensor, group: Sequence[Tensor], stream: Stream) -> Grid:
        """Returns the values that the weight may take. `group` is its fused group."""

    def pack(self, codes: Array, scales: Array, zeros: Array | None) -> tuple[Array, ...]:
        """Returns the parts that its encoder makes of a band, from float32 values of the grid."""
