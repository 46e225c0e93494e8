"""Applies a family's rules: every rule must find its tensor, and every tensor its rule."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from weighbridge.checkpoint import Tensor
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.formats.layouts.llama_cpp.transforms import Transform, split_rows, take_rows
from weighbridge.formats.layouts.unclaimed import Unclaimed
from weighbridge.formats.schemes.ggml import reshape


@dataclass(frozen=True)
class Rule:
    """A rule renames one layer: its `weight`, and perhaps its `bias`."""

    stored: str
    name: str | Mapping[str, str]
    """`{expert}` unstacks the first axis. A mapping cuts it into layers, and gives their rows."""

    shape: str
    """Each stored axis is a formula such as `heads*head`. The tensor sets a size not yet known."""

    undo: Transform | None = None
    bias: bool | str = False
    """A string names a flag, which the first layer to ask sets for all the others."""

    when: str | None = None
    """This flag says whether the layer exists."""

    unless: str | None = None
    bare: bool = False
    """A bare rule's names are those of a tensor, not of a layer."""


def same_names(shape: str, *names: str, bias: bool = False) -> list[Rule]:
    """Returns the rules for layers of one shape that keep their stored names."""
    return [Rule(name, name, shape, bias=bias) for name in names]


class Renamer:
    def __init__(self, uri: str, family: str, stored: Mapping[str, Tensor]) -> None:
        self.uri = uri
        self.family = family
        self.unclaimed = Unclaimed(stored, self._missing)
        self.sizes: dict[str, int] = {}
        self.flags: dict[str, bool] = {}
        self._tensors: dict[str, Tensor] = {}

    def apply(self, rules: Iterable[Rule], stored_prefix: str = "", prefix: str = "") -> None:
        for rule in rules:
            stored, axes = stored_prefix + rule.stored, rule.shape.split()
            suffix = "" if rule.bare else ".weight"
            if not self._has(rule.when or True, stored + suffix):
                continue
            if rule.unless and self.flags[rule.unless]:
                continue
            self._place(rule, self._claim(stored + suffix, axes), prefix, suffix)
            if self._has(rule.bias, f"{stored}.bias"):
                self._place(rule, self._claim(f"{stored}.bias", axes[:1]), prefix, ".bias")

    def finish(self) -> dict[str, Tensor]:
        if self.unclaimed:
            raise CheckpointError(
                ErrorCode.UNUSED_TENSOR,
                f"{self.uri} holds {len(self.unclaimed)} tensors that a {self.family} model has no "
                f"place for, such as {next(iter(self.unclaimed))}; set `names` to `stored` to get "
                "the tensors as they are",
            )
        return self._tensors

    def wrong_shape(self, tensor: Tensor, needed: str) -> CheckpointError:
        return CheckpointError(
            ErrorCode.WRONG_SHAPE,
            f"{self.uri}: {tensor.name} is {list(tensor.shape)}, and this {self.family} model "
            f"needs {needed}; convert the model again",
        )

    def _has(self, flag: bool | str, name: str) -> bool:
        if isinstance(flag, bool):
            return flag
        return self.flags.setdefault(flag, name in self.unclaimed)

    def _missing(self, name: str) -> CheckpointError:
        return CheckpointError(
            ErrorCode.MISSING_TENSOR,
            f"{self.uri} lacks {name}, which a {self.family} model needs; convert the model "
            "again, or set `names` to `stored` to get the tensors that are there",
        )

    def _claim(self, name: str, axes: list[str]) -> Tensor:
        tensor = self.unclaimed.take(name)
        if not tensor.is_float:
            raise CheckpointError(
                ErrorCode.UNSUPPORTED_DTYPE,
                f"{self.uri}: {name} is {tensor.dtype}; convert it again",
            )
        # Writers drop axes of size one: those that are always one, or else leading ones.
        shape = list(tensor.shape)
        for index, axis in enumerate(axes):
            if axis == "1" and len(shape) < len(axes):
                shape.insert(index, 1)
        shape = [1] * (len(axes) - len(shape)) + shape
        if len(shape) > len(axes) or not all(map(self._fits, axes, shape)):
            needed = ", ".join(str(self._size(axis) or axis) for axis in axes)
            raise self.wrong_shape(tensor, f"[{needed}]")
        return tensor if tuple(shape) == tensor.shape else reshape(tensor, tuple(shape))

    def _factor(self, factor: str) -> int:
        return int(factor) if factor.isdigit() else self.sizes.get(factor, 0)

    def _size(self, axis: str) -> int:
        """Returns the axis's size, or zero if that is not known yet."""
        terms = [math.prod(map(self._factor, term.split("*"))) for term in axis.split("+")]
        return sum(terms) if all(terms) else 0

    def _fits(self, axis: str, size: int) -> bool:
        if not self._size(axis):
            factors = {factor: self._factor(factor) for factor in axis.split("*")}
            (unknown,) = (factor for factor, value in factors.items() if not value)
            self.sizes[unknown] = size // math.prod(filter(None, factors.values()))
        return 0 < size == self._size(axis)

    def _place(self, rule: Rule, tensor: Tensor, prefix: str, suffix: str) -> None:
        if rule.undo:
            tensor = rule.undo(tensor, self.sizes)
        if not isinstance(rule.name, str):
            pieces = split_rows(tensor, {n: self._size(rows) for n, rows in rule.name.items()})
        elif "{expert}" in rule.name:
            count, rows, cols = tensor.shape
            names = ((n, rule.name.format(expert=n)) for n in range(count))
            pieces = {name: take_rows(tensor, (rows, cols), n * rows) for n, name in names}
        else:
            pieces = {rule.name: tensor}
        for name, piece in pieces.items():
            full_name = prefix + name + suffix
            self._tensors[full_name] = reshape(piece, piece.shape, full_name)
