"""Goes between a scheme's parts and a layout's names for them, in both directions."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.checkpoint.encoding import InputQuantization
from weighbridge.checkpoint.refusals import inconsistent
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.families.roles import kind_of, module_of
from weighbridge.formats.schemes.scheme import Part, Scheme, number_reader
from weighbridge.writing.banded import EncodedPart
from weighbridge.writing.stored import StoredTensor
from weighbridge_kernels.dtypes import Array, DType

Names = Mapping[Part, str]
"""A layout names each part by what follows its module. More names to read may follow a space."""

_INPUT_SCALES = ("input_scale", "input_global_scale", "activation_scale")
_QUANTIZED_PART = re.compile(r"scales?(_\w+)?$|zero|absmax|qweight|codebook|quant_state|\.biases$")


def store_parts(
    weight: Tensor,
    parts: Mapping[Part, EncodedPart],
    names: Names,
    number_shape: tuple[int, ...] = (),
) -> list[StoredTensor]:
    module = module_of(weight.name)
    return [
        part._replace(shape=part.shape or number_shape).named(f"{module}.{names[kind].split()[0]}")
        for kind, part in parts.items()
    ]


class Parts:
    """These are a checkpoint's stored tensors, while each weight takes the place of its parts."""

    def __init__(self, stored: Checkpoint) -> None:
        self.stored = stored
        self._tensors = dict(stored.tensors)
        self._read: dict[tuple[str, tuple[int, ...]], Array] = {}

    def codes(self, kinds: Collection[tuple[DType, str]]) -> Iterator[tuple[str, Tensor]]:
        """Yields each module that has a matrix with one of these dtypes and names, and that."""
        for name, tensor in self.stored.tensors.items():
            module, _, last = name.rpartition(".")
            if (tensor.dtype, last) in kinds and len(tensor.shape) == 2:
                if 0 in tensor.shape:
                    raise inconsistent(self.stored, "is quantized, but empty", tensor)
                yield module, tensor

    def has(self, module: str, name: str) -> bool:
        return f"{module}.{name}" in self._tensors

    def take(self, module: str, names: str) -> Tensor:
        """Takes the first of a module's tensors that exists. Spaces separate the names."""
        for name in names.split():
            if self.has(module, name):
                return self._tensors.pop(f"{module}.{name}")
        problem = f"{module}.{names.split()[0]} is missing, and no shard holds it"
        raise inconsistent(self.stored, problem)

    def take_number(self, module: str, names: str) -> Callable[[], float]:
        return number_reader(self.take(module, names))

    def read_once_per_kind(self, part: Tensor, codes: Tensor) -> Array:
        """Returns a small part that gives a weight's shape, or that of an earlier weight like it.

        Reading each would cost a request for every weight, so the caller verifies it later.
        """
        key = kind_of(part.name), codes.shape
        if key not in self._read:
            self._read[key] = part.read()
        return self._read[key]

    def decode(
        self, codes: Tensor, scheme: Scheme, names: Names, inputs: InputQuantization | None
    ) -> Tensor:
        """Takes a weight's other parts, and returns the weight."""
        module = codes.name.rpartition(".")[0]
        parts = {p: codes if p == "codes" else self.take(module, names[p]) for p in scheme.parts}
        return scheme.decode(f"{module}.weight", parts, inputs)

    def put(self, codes: Tensor, weight: Tensor) -> None:
        if weight.name != codes.name and (plain := self._tensors.get(weight.name)):
            raise inconsistent(self.stored, "is stored both plain and quantized", plain)
        self._tensors[codes.name] = weight
        # These are left over from calibration, where the config does not call for them.
        for suffix in _INPUT_SCALES:
            self._tensors.pop(f"{module_of(weight.name)}.{suffix}", None)

    def tensors(self) -> Iterable[Tensor]:
        return self._tensors.values()


def refuse_leftover_config(stored: Checkpoint, method: str) -> None:
    """Scripts that merge or dequantize a model often keep the config of its quantized base."""
    is_plain = all(t.is_float or len(t.shape) < 2 or t.rows == 1 for t in stored.tensors.values())
    if is_plain and not any(_QUANTIZED_PART.search(name) for name in stored.tensors):
        raise CheckpointError(
            ErrorCode.INCONSISTENT_CHECKPOINT,
            f"{stored.uri} holds only plain weights, but `quantization_config` in its config.json "
            f"says {method}; if they were merged or dequantized, delete that entry",
        )
