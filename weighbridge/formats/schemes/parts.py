"""A quantized checkpoint's stored tensors, while each weight is joined with its scales."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.checkpoint.refusals import inconsistent
from weighbridge.families.roles import module_of
from weighbridge.storage.storable import storable
from weighbridge_kernels.dtypes import F32, DType

_INPUT_SCALES = ("input_scale", "input_global_scale", "activation_scale")


@storable
def _read_number(tensor: Tensor) -> float:
    return float(tensor.read(dtype=F32)[0, 0])


class Parts:
    def __init__(self, stored: Checkpoint) -> None:
        self.stored = stored
        self._tensors = dict(stored.tensors)

    def codes(self, dtype: DType, suffix: str = "weight") -> Iterator[tuple[str, Tensor]]:
        """Each module whose parameter `suffix` is a matrix of `dtype`, with that matrix."""
        for name, tensor in self.stored.tensors.items():
            module, _, last = name.rpartition(".")
            if last == suffix and tensor.dtype == dtype and len(tensor.shape) == 2:
                if 0 in tensor.shape:
                    raise inconsistent(self.stored, f"{name} is quantized, but empty")
                yield module, tensor

    def has(self, name: str) -> bool:
        return name in self._tensors

    def take(self, *names: str) -> Tensor:
        """The first of them that exists."""
        for name in names:
            if name in self._tensors:
                return self._tensors.pop(name)
        raise inconsistent(self.stored, f"{names[0]} is missing, and no shard holds it")

    def take_number(self, *names: str) -> Callable[[], float]:
        """It is read only when called for, so that planning reads headers alone."""
        tensor = self.take(*names)
        if not tensor.is_float or math.prod(tensor.shape) != 1:
            raise self.wrong(tensor, "one float")
        return partial(_read_number, tensor)

    def wrong(self, tensor: Tensor, expected: str) -> Exception:
        found = f"{tensor.dtype} {list(tensor.shape)}"
        return inconsistent(self.stored, f"{tensor.name} is {found}, but should be {expected}")

    def put(self, codes: Tensor, weight: Tensor) -> None:
        if weight.name != codes.name and weight.name in self._tensors:
            raise inconsistent(self.stored, f"{weight.name} is stored both plain and quantized")
        self._tensors[codes.name] = weight
        # Left over from calibration, where the config does not call for them.
        for suffix in _INPUT_SCALES:
            self._tensors.pop(f"{module_of(weight.name)}.{suffix}", None)

    def joined(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self._tensors.values()}
