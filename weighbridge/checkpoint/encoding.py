"""How a tensor is stored, and so what it may cost in quality."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from weighbridge.contract.gates import GATES, TENSOR_GATES, Gate
from weighbridge.storage.storable import storable

Activations = Literal["dynamic", "static", "none"]
"""A layer's inputs are rounded under scales that are found or that are stored, or not at all."""


@storable
class Limits(NamedTuple):
    warn: float
    fail: float | None


@storable
@dataclass(frozen=True)
class Tolerance:
    """A tolerance holds default gates. Those on the model default to an 8-bit format's."""

    min_sqnr_db: Limits
    min_row_sqnr_db: Limits
    max_gain_error: Limits = field(default=Limits(0.015, 0.03))
    max_kl_mean: Limits = field(default=Limits(0.08, 0.16))
    max_perplexity_ratio: Limits = field(default=Limits(1.08, 1.2))
    min_top1_agreement: Limits = field(default=Limits(0.82, None))
    min_cosine: Limits = field(default=Limits(0.95, 0.9))

    def after(self, earlier: "Tolerance") -> "Tolerance":
        """Returns what two roundings in a row may cost, as their noise adds up."""
        return Tolerance(
            **{
                name: _chain(GATES[name], getattr(self, name), getattr(earlier, name))
                for name in GATES
            }
        )

    def with_tensor_gates_of(self, other: "Tolerance") -> "Tolerance":
        return replace(self, **{name: getattr(other, name) for name in TENSOR_GATES})


def _chain(gate: Gate, first: Limits, second: Limits) -> Limits:
    warn = round(gate.chain(first.warn, second.warn), 4)
    if first.fail is None or second.fail is None:
        return Limits(warn, None)
    return Limits(warn, round(gate.chain(first.fail, second.fail), 4))


@storable
@dataclass(frozen=True, slots=True)
class InputQuantization:
    """This says how a runtime rounds a layer's input before it multiplies."""

    granularity: Literal["token", "tensor", "group"]
    limit: float = 448.0
    """The largest magnitude gets this code."""

    scale_dtype: Literal["float32", "bfloat16", "e8m0"] = "float32"
    group_size: int = 128
    """So many of a token's values share a scale, where the granularity is `group`."""

    codes: Literal["e4m3", "int8", "nvfp4", "mxfp4"] = "e4m3"
    static_scale: Callable[[], float] | None = field(default=None, repr=False)
    """Reads a calibrated scale: the whole input's, or the one above its groups' scales."""

    is_symmetric: bool = True
    """Otherwise integer codes span the values' range, and zero gets whichever code that takes."""
    static_zero: Callable[[], float] | None = field(default=None, repr=False)
    """Reads the calibrated code of zero, for inputs that are static and not symmetric."""


@storable
@dataclass(frozen=True, slots=True)
class Encoding:
    name: str
    tolerance: Tolerance
    quantized: bool = True
    inputs: InputQuantization | None = None
    largest_codes: tuple[float, ...] = ()
    """The largest magnitude under a scale gets one of these codes."""


# Rounding to bfloat16 costs 55 dB on real weights, and 48 dB at the very worst.
PLAIN_TOLERANCE = Tolerance(
    min_sqnr_db=Limits(48, 44), min_row_sqnr_db=Limits(44, 38), min_cosine=Limits(0.995, 0.98)
)
