"""Hands out stored tensors by name, so that a reader sees which are missing and which are left."""

from collections.abc import Callable, Mapping

from weighbridge.checkpoint import Tensor
from weighbridge.contract.errors import CheckpointError


class Unclaimed(dict[str, Tensor]):
    """These tensors have not been taken yet. `missing` makes the error for any other name."""

    def __init__(
        self, tensors: Mapping[str, Tensor], missing: Callable[[str], CheckpointError]
    ) -> None:
        super().__init__(tensors)
        self._missing = missing

    def __missing__(self, name: str) -> Tensor:
        raise self._missing(name)

    def take(self, name: str) -> Tensor:
        tensor = self[name]
        del self[name]
        return tensor
