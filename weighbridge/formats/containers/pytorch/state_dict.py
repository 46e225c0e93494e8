"""Finds the tensors in what `torch.save` pickled."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from weighbridge.formats.containers.pytorch.dtypes import BY_NAME, BY_STORAGE, UNTYPED_STORAGE
from weighbridge.formats.containers.pytorch.unpickle import Call, Global, Persistent
from weighbridge.formats.containers.safetensors.header import are_sizes
from weighbridge_kernels.dtypes import DType

_WRAPPERS = ("state_dict", "model_state_dict", "model", "module")
_STORAGES = BY_STORAGE | {UNTYPED_STORAGE: np.dtype(np.uint8)}
_TENSORS = ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")


@dataclass(frozen=True, slots=True)
class View:
    """A tensor, as a window on a storage. Offset and strides count elements."""

    storage: str
    storage_bytes: int
    dtype: DType
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def find_views(pickled: Any) -> dict[str, View]:
    """Raises ValueError unless it is a state dict, or a training checkpoint that holds one."""
    if not isinstance(pickled, dict):
        raise ValueError(f"it holds {_describe(pickled)}, not a state dict")
    wrapped = [key for key in _WRAPPERS if isinstance(pickled.get(key), dict)]
    views = {}
    for name, value in (pickled[wrapped[0]] if len(wrapped) == 1 else pickled).items():
        view = _view(value)
        if not isinstance(name, str) or view is None:
            raise ValueError(f"{name!r} is {_describe(value)}, not a plain tensor")
        name.encode()  # a lone surrogate is no name
        views[name] = view
    return views


def _describe(value: Any) -> str:
    match value:
        case Call(Global(name)):
            return f"pickled code ({name}), which is never run"
    return f"a {type(value).__name__}"


def _view(value: Any) -> View | None:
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
                case [Global(name), *rest] if name in BY_NAME:
                    dtype = BY_NAME[name]
            # What may follow marks a tensor as lazily negated or conjugated.
            if not any(rest) and len(shape) == len(strides):
                numbers = ([offset, size], list(shape), list(strides))
                if all(map(are_sizes, numbers)):
                    return View(key, size, dtype, offset, shape, strides)
    return None
