"""What compressed-tensors needs to know of each scheme that it stores."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from weighbridge.checkpoint import Config, Tensor
from weighbridge.checkpoint.encoding import InputQuantization
from weighbridge.formats.layouts.parts import Names, Parts, store_parts
from weighbridge.formats.schemes.scheme import Scheme
from weighbridge.writing.stored import StoredTensor
from weighbridge_kernels.dtypes import DType

S = TypeVar("S", bound=Scheme)

NUMBER_SHAPE = (1,)  # transformers refuses [].


class Declaration(NamedTuple):
    format: str
    weights: Config
    inputs: Config | None = None
    kv_cache: Config | None = None
    more: Mapping[str, Any] = {}


class Compressor(Protocol[S]):
    """A compressor is one scheme's part of the layout: its entries in the config, and its names."""

    scheme_type: type[S]
    codes: Sequence[tuple[DType, str]]
    """A weight's codes have one of these dtypes, with its name."""
    names: ClassVar[Names]

    def read_scheme(self, weights: Config, declared: Config) -> S | None:
        """Returns None if a group's `weights` are another compressor's."""

    def read_inputs(
        self, inputs: Config, declared: Config, parts: Parts, module: str
    ) -> InputQuantization | None:
        """Returns None if a group's `input_activations` are another compressor's."""

    def read(
        self, parts: Parts, codes: Tensor, scheme: S, inputs: InputQuantization | None
    ) -> Tensor:
        module = codes.name.rpartition(".")[0]
        if parts.has(module, "weight_zero_point"):  # Floats are always symmetric.
            parts.take(module, "weight_zero_point")
        return parts.decode(codes, scheme, self.names, inputs)

    def store(self, weight: Tensor, group: Sequence[Tensor], scheme: S) -> list[StoredTensor]:
        return store_parts(weight, scheme.encode(weight, group), self.names, NUMBER_SHAPE)

    def declare(self, scheme: S) -> Declaration: ...
