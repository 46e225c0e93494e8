"""Finds the tensors in what `torch.save` pickled."""

from dataclasses import dataclass
from typing import Any

from weighbridge.formats.containers.pytorch.unpickle import Call, Global, Persistent
from weighbridge.formats.containers.safetensors.header import DTYPES, are_sizes
from weighbridge_kernels.dtypes import U8, DType

_STORAGE_KINDS = {
    "BFloat16": "BF16",
    "Half": "F16",
    "Float": "F32",
    "Double": "F64",
    "ComplexFloat": "C64",
    "Bool": "BOOL",
    "Byte": "U8",
    "Char": "I8",
    "Short": "I16",
    "Int": "I32",
    "Long": "I64",
}
TYPED_STORAGES = {f"torch.{kind}Storage": DTYPES[name] for kind, name in _STORAGE_KINDS.items()}
UNTYPED_STORAGE = "torch.storage.UntypedStorage"
"""Dtypes that came later have no storage class, and are named beside an untyped storage."""

_NAMED_DTYPES = {f"torch.{dtype.name}": dtype for dtype in DTYPES.values()}
_WRAPPERS = ("state_dict", "model_state_dict", "model", "module")
_STORAGES = TYPED_STORAGES | {UNTYPED_STORAGE: U8}
_TENSORS = ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")


@dataclass(frozen=True, slots=True)
class PickledTensor:
    """A pickle gives a tensor as a window on a storage. Offset and strides count elements."""

    storage: str
    storage_bytes: int
    dtype: DType
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def find_tensors(pickled: Any) -> dict[str, PickledTensor]:
    """Raises ValueError unless given a state dict, or a training checkpoint that holds one."""
    if not isinstance(pickled, dict):
        raise ValueError(f"it holds {_describe(pickled)}, not a state dict")
    wrapped = [key for key in _WRAPPERS if isinstance(pickled.get(key), dict)]
    tensors = {}
    for name, value in (pickled[wrapped[0]] if len(wrapped) == 1 else pickled).items():
        tensor = _as_tensor(value)
        if not isinstance(name, str) or tensor is None:
            raise ValueError(f"{name!r} is {_describe(value)}, not a plain tensor")
        name.encode()  # a lone surrogate is no name
        tensors[name] = tensor
    return tensors


def _describe(value: Any) -> str:
    match value:
        case Call(Global(name)):
            return f"pickled code ({name}), which is never run"
    return f"a {type(value).__name__}"


def _as_tensor(value: Any) -> PickledTensor | None:
    match value:
        case Call(Global("torch._utils._rebuild_parameter"), (data, *_)):
            value = data
    match value:
        case Call(
            Global(rebuild),
            (
                Persistent(("storage", Global(kind), str(key), _, int(count), *legacy_view)),
                int(offset),
                tuple(shape),
                tuple(strides),
                _,
                _,
                *rest,
            ),
        ) if rebuild in _TENSORS and kind in _STORAGES and not any(legacy_view):
            dtype = _STORAGES[kind]
            size = count * dtype.itemsize
            match rest:
                case [Global(name), *rest] if name in _NAMED_DTYPES:
                    dtype = _NAMED_DTYPES[name]
            # What may follow marks a tensor as lazily negated or conjugated.
            is_plain = not any(rest) and len(shape) == len(strides)
            if is_plain and all(map(are_sizes, ([offset, size], list(shape), list(strides)))):
                return PickledTensor(key, size, dtype, offset, shape, strides)
    return None
