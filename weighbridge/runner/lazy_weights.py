"""Keeps weights in storage until an operation needs them.

transformers renames, stacks and ties these like any tensors, and its modules then run on them. A
linear layer streams its rows, an embedding reads the rows that are looked up, and only the experts
that tokens reach are read. Any other operation gets the whole weight for its duration.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.views import matrices_of, stacked
from weighbridge.families.experts import Stack, expert_stack_of
from weighbridge.families.roles import Role, role_of
from weighbridge.runner.loader import Loader
from weighbridge.torch.arrays import load_tensor
from weighbridge_kernels.dtypes import F32

_ATEN = torch.ops.aten


@dataclass
class _Contents:
    loader: Loader
    matrices: list[list[Tensor]]
    """A stack has a matrix for each expert. A matrix is its parts' rows, one after another."""

    is_transposed: bool = False
    """The module wants each matrix as [in, out]."""

    changed: torch.Tensor | None = None
    """The values are kept here once a module has written to them."""


class LazyWeight(torch.Tensor):
    """A lazy weight stands for a float32 matrix, or for a stack of them."""

    contents: _Contents
    axes: int
    """This is `ndim`, which as a subclass's attribute would take a turn through torch."""

    @staticmethod
    def __new__(cls: Any, contents: _Contents, shape: Sequence[int]) -> "LazyWeight":
        weight: LazyWeight = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=torch.float32, device=contents.loader.device
        )
        weight.contents, weight.axes = contents, len(shape)
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({self.contents.matrices[0][0].name}, {tuple(self.shape)})"

    def materialize(self, to_change: bool = False) -> torch.Tensor:
        contents = self.contents
        if contents.changed is not None:
            return contents.changed
        parts = [part for matrix in contents.matrices for part in matrix]
        contents.loader.observations.unrounded |= {p.name for p in parts if p.encoding.inputs}
        pieces = [contents.loader.whole(part) for part in parts]
        values = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        if contents.is_transposed:
            values = values.reshape(*self.shape[:-2], -1, self.shape[-2]).mT
        values = values.reshape(self.shape)
        if to_change:
            contents.changed = values
        return values

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        shortcut = _SHORTCUTS.get(func)
        result = shortcut(*args, **kwargs or {}) if shortcut else None
        if result is not None:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (_ATEN.detach.default, _ATEN.alias.default):
            return LazyWeight(args[0].contents, args[0].shape)

        def real(value: Any) -> Any:
            is_lazy = isinstance(value, LazyWeight)
            return value.materialize(func._schema.is_mutable) if is_lazy else value

        return func(*tree_map(real, args), **tree_map(real, kwargs or {}))


def lazy_weight(tensor: Tensor, loader: Loader) -> torch.Tensor:
    """Returns a lazy matrix. Vectors, convolutions and integers are small, and are read at once."""
    is_large = tensor.is_float and len(tensor.shape) in (2, 3) and min(tensor.shape[-2:]) >= 8
    # However narrow a linear layer is, its inputs are calibrated and rounded.
    if not is_large and role_of(tensor) is not Role.LINEAR:
        values = load_tensor(tensor, F32, loader.pool).to(loader.device)
        return values.float() if values.dtype == torch.float64 else values
    return LazyWeight(_Contents(loader, [[matrix] for matrix in matrices_of(tensor)]), tensor.shape)


def lazy_stack(stack: Stack, loader: Loader) -> torch.Tensor:
    if len(stack.shape) == 2:
        biases = [bias for expert in stack.experts for bias in expert]
        return lazy_weight(stacked(biases[0].name, stack.shape, biases), loader)
    return LazyWeight(_Contents(loader, stack.experts, stack.is_transposed), stack.shape)


def move_to(module: torch.nn.Module, loader: Loader, device: torch.device) -> None:
    """Does the work of `module.to(device)` without reading every weight."""
    loader.device = device
    loader.kept.clear()
    moved: dict[torch.Tensor, torch.Tensor] = {}
    for holder in module.modules():
        own = {"recurse": False, "remove_duplicate": False}
        for name, old in [*holder.named_parameters("", **own), *holder.named_buffers("", **own)]:
            if old not in moved:  # Tied weights stay one.
                is_lazy = isinstance(old, LazyWeight) and old.contents.changed is None
                # A lazy weight is on the device that its loader had when it was made.
                new = old.detach() if is_lazy else old.detach().clone().to(device)
                is_parameter = isinstance(old, torch.nn.Parameter)
                moved[old] = torch.nn.Parameter(new, requires_grad=False) if is_parameter else new
            setattr(holder, name, moved[old])


def dense_weights(parameters: Iterable[Any]) -> Iterator[Tensor]:
    """Yields what the parameters will read, but for experts, as any of those may stay unused."""
    matrices = (each.contents.matrices[0] for each in parameters if _is_stored(each, 2))
    return (part for matrix in matrices for part in matrix if not expert_stack_of(part.name))


def _is_stored(weight: Any, axes: int, or_transposed: bool = False) -> bool:
    return (
        isinstance(weight, LazyWeight)
        and weight.contents.changed is None
        and weight.axes == axes
        and (or_transposed or not weight.contents.is_transposed)
    )


def _batched_product(input: Any, mat2: Any) -> torch.Tensor | None:
    """Passes over the zeros that Llama 4 gives each expert for tokens routed elsewhere."""
    if not _is_stored(mat2, 3, or_transposed=True):
        return None
    loader = mat2.contents.loader
    outputs: torch.Tensor = input.new_zeros((*input.shape[:2], mat2.shape[2]))
    for expert, parts in enumerate(mat2.contents.matrices):
        routed = input[expert].any(-1)
        if not len(tokens := input[expert, routed]):
            continue
        if mat2.contents.is_transposed:
            outputs[expert, routed] = torch.cat([loader.linear(tokens, p) for p in parts], -1)
        else:
            outputs[expert, routed] = tokens @ mat2[expert]
    return outputs


def _linear(input: Any, weight: Any, bias: Any = None) -> torch.Tensor | None:
    if not _is_stored(weight, 2):
        return None
    outputs = [weight.contents.loader.linear(input, part) for part in weight.contents.matrices[0]]
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
    return output if bias is None else output + bias


def _transpose(weight: Any) -> LazyWeight | None:
    if not _is_stored(weight, 2):
        return None
    return LazyWeight(replace(weight.contents, is_transposed=True), weight.shape[::-1])


def _product(input: Any, other: Any) -> torch.Tensor | None:
    """Takes `input @ weight.T`, as Falcon writes it, for the linear layer that it is."""
    is_transposed = _is_stored(other, 2, or_transposed=True) and other.contents.is_transposed
    if isinstance(input, LazyWeight) or not is_transposed:
        return None
    weight = LazyWeight(replace(other.contents, is_transposed=False), other.shape[::-1])
    return _linear(input, weight)


def _embedding(input: Any, weight: Any, max_norm: Any = None, **_: Any) -> Any:
    if not _is_stored(weight, 2) or max_norm is not None or len(weight.contents.matrices[0]) > 1:
        return None
    return weight.contents.loader.look_up(input, weight.contents.matrices[0][0])


def _index(weight: Any, index: Any) -> Any:
    if index is Ellipsis:
        return weight
    is_number = type(index) is int or (type(index) is torch.Tensor and index.ndim == 0)
    if not _is_stored(weight, 3, or_transposed=True) or not is_number:
        return None
    matrix = weight.contents.matrices[int(index)]
    return LazyWeight(replace(weight.contents, matrices=[matrix]), weight.shape[1:])


def _stack(tensors: Sequence[Any], dim: int = 0) -> LazyWeight | None:
    if dim or not all(_is_stored(w, 2) and w.shape == tensors[0].shape for w in tensors):
        return None
    contents = _Contents(tensors[0].contents.loader, [w.contents.matrices[0] for w in tensors])
    return LazyWeight(contents, (len(tensors), *tensors[0].shape))


def _concatenate(tensors: Sequence[Any], dim: int = 0) -> LazyWeight | None:
    """Joins weights along their rows."""
    *experts, _, cols = shape = tensors[0].shape
    alike = all(
        _is_stored(w, len(shape)) and [*w.shape[:-2], w.shape[-1]] == [*experts, cols]
        for w in tensors
    )
    if not alike or dim not in (-2, len(shape) - 2):
        return None
    by_expert = zip(*(w.contents.matrices for w in tensors), strict=True)
    matrices = [[part for matrix in joined for part in matrix] for joined in by_expert]
    rows = sum(w.shape[-2] for w in tensors)
    return LazyWeight(_Contents(tensors[0].contents.loader, matrices), (*experts, rows, cols))


# Each shortcut returns None where it does not apply.
_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    torch.Tensor.T.__get__: _transpose,  # type: ignore[attr-defined]
    torch.matmul: _product,
    torch.Tensor.matmul: _product,
    torch.Tensor.__matmul__: _product,
    functional.embedding: _embedding,
    torch.Tensor.__getitem__: _index,
    torch.bmm: _batched_product,
    torch.stack: _stack,
    torch.cat: _concatenate,
}
