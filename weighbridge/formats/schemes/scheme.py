"""What every number format offers to the layouts that store it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import ClassVar, Literal, Protocol

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.encoding import Activations, InputQuantization
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.families.fusion import layer_name
from weighbridge.storage.storable import storable
from weighbridge.writing.banded import EncodedPart, number
from weighbridge.writing.grids import Roundable
from weighbridge_kernels.blocks import Block
from weighbridge_kernels.dtypes import F32, Array, DType

Part = Literal["codes", "scales", "zeros", "groups", "global_scale", "input_scale"]


@storable
class Scheme(Roundable, Protocol):
    """A scheme is a number format with its options. It knows no stored name and no config."""

    largest_codes: ClassVar[tuple[float, ...]] = ()
    """The largest magnitude under a scale gets one of these codes."""

    finer_split: ClassVar[str] = (
        "use `granularity: channel` in the compressed-tensors layout of FP8"
    )
    """This is the cure where tensor-parallel ranks cannot split the scheme's blocks."""

    @property
    def name(self) -> str:
        """Its weights' encoding has this name."""

    @property
    def activations(self) -> Activations:
        return "none"

    @property
    def parts(self) -> tuple[Part, ...]:
        """A weight is decoded from these."""

    @property
    def block(self) -> Block:
        """Ranks cannot split so many rows and columns, as they share a scale."""

    def keeps(self, weight: Tensor) -> bool:
        """Returns whether the weight has codes and scales that `encode` copies without loss."""
        return False

    def copies(self, weight: Tensor) -> bool:
        """Returns whether `encode` takes the weight's own codes, if perhaps not without loss."""
        return self.keeps(weight)

    def encode(self, weight: Tensor, group: Sequence[Tensor]) -> dict[Part, EncodedPart]:
        """Plans a weight's parts, or refuses its shape. Its fused `group` shares its file."""

    def decode(
        self, name: str, parts: Mapping[Part, Tensor], inputs: InputQuantization | None
    ) -> Tensor:
        """Returns the weight, with its default gates. Raises `WrongPartError`."""


class WrongPartError(Exception):
    """A stored part has another shape or dtype than its scheme calls for."""

    def __init__(self, part: Tensor, expected: str) -> None:
        self.part = part
        self.problem = f"is {part.dtype} {list(part.shape)}, but should be {expected}"


def calibrated(
    dtype: DType, measured: Sequence[str], scale_for: Callable[[float], Array | float]
) -> EncodedPart:
    """Plans one scale, for the largest of the peaks that calibration has `measured`."""
    return number(dtype, lambda stream: scale_for(max(stream.peaks[key] for key in measured)))


def number_reader(part: Tensor) -> Callable[[], float]:
    """The number is read only when it is called for, so that planning reads headers alone."""
    if not part.is_float or part.rows * part.cols != 1:
        raise WrongPartError(part, "one float")
    return partial(_read_number, part)


@storable
def _read_number(part: Tensor) -> float:
    return float(part.read(dtype=F32)[0, 0])


def require_whole_blocks(weight: Tensor, size: int, other_cure: str) -> None:
    if weight.cols % size:
        raise RequestError(
            ErrorCode.UNALIGNED_SHAPE,
            f"{weight.name} has {weight.cols} columns, and this format needs a multiple of "
            f"{size}; add '*.{layer_name(weight)}' to `target.skip`, or {other_cure}",
        )
