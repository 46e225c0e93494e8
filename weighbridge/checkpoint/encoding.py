"""How a tensor is stored, and so what it may cost in quality."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Literal, NamedTuple

from weighbridge.storage.storable import storable


@storable
class Limits(NamedTuple):
    warn: float
    fail: float | None


@storable
@dataclass(frozen=True)
class Tolerance:
    """Default gates, named as in a request. The model gates default to those of 8-bit formats."""

    min_sqnr_db: Limits
    min_row_sqnr_db: Limits
    max_gain_error: Limits = field(default=Limits(0.015, 0.03))
    max_kl_mean: Limits = field(default=Limits(0.08, 0.16))
    max_perplexity_ratio: Limits = field(default=Limits(1.08, 1.2))
    min_top1_agreement: Limits = field(default=Limits(0.82, None))
    min_cosine: Limits = field(default=Limits(0.95, 0.9))

    def after(self, earlier: "Tolerance") -> "Tolerance":
        """What two roundings in a row may cost: their noise adds up."""
        return Tolerance(
            **{
                gate.name: _chain(gate.name, getattr(self, gate.name), getattr(earlier, gate.name))
                for gate in fields(self)
            }
        )

    def with_tensor_gates_of(self, other: "Tolerance") -> "Tolerance":
        return replace(
            self,
            min_sqnr_db=other.min_sqnr_db,
            min_row_sqnr_db=other.min_row_sqnr_db,
            max_gain_error=other.max_gain_error,
        )


def _chain(gate: str, first: Limits, second: Limits) -> Limits:
    def combine(a: float, b: float) -> float:
        if gate.endswith("_db"):
            return round(-10 * math.log10(10 ** (-a / 10) + 10 ** (-b / 10)), 1)
        return round(a + b if gate in ("max_gain_error", "max_kl_mean") else a * b, 4)

    if first.fail is None or second.fail is None:
        return Limits(combine(first.warn, second.warn), None)
    return Limits(combine(first.warn, second.warn), combine(first.fail, second.fail))


@storable
@dataclass(frozen=True, slots=True)
class InputQuantization:
    """How a runtime rounds a layer's input before it multiplies."""

    granularity: Literal["token", "tensor", "group"]
    limit: float = 448.0
    """The code that the largest magnitude gets."""

    scale_dtype: Literal["float32", "bfloat16", "e8m0"] = "float32"
    group_size: int = 128
    """How many of a token's values share a scale, where the granularity is `group`."""

    codes: Literal["e4m3", "int8", "nvfp4", "mxfp4"] = "e4m3"
    static_scale: Callable[[], float] | None = field(default=None, repr=False)
    """Reads a calibrated scale: the whole input's in FP8, the global one in NVFP4."""


@storable
@dataclass(frozen=True, slots=True)
class Encoding:
    name: str
    tolerance: Tolerance
    quantized: bool = True
    inputs: InputQuantization | None = None


# Rounding to bfloat16 costs 55 dB on real weights, and 48 dB at the very worst.
PLAIN_TOLERANCE = Tolerance(
    min_sqnr_db=Limits(48, 44), min_row_sqnr_db=Limits(44, 38), min_cosine=Limits(0.995, 0.98)
)
