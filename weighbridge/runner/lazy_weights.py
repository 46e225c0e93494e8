"""Keeps weights in storage until an operation needs them.

transformers renames, stacks and ties these like any tensors, and its modules then run on them. A
linear layer streams its rows, an embedding reads the rows that are looked up, and only the experts
that tokens reach are read. Any other operation gets the whole weight for its duration.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.encoding import InputQuantization
from weighbridge.checkpoint.views import RowRange, matrices_of
from weighbridge.families.experts import Stack, expert_stack_of
from weighbridge.families.roles import Role, role_of
from weighbridge.runner.faults import CannotRun
from weighbridge.runner.fetching import Prefetcher, Rows
from weighbridge.storage.parallel import Pool
from weighbridge.torch.arrays import load_tensor
from weighbridge.torch.qdq import round_inputs
from weighbridge_kernels.dtypes import F32

CHUNK_ELEMENTS = 1 << 22
MIN_ONEDNN_ELEMENTS = 1 << 16
_ATEN = torch.ops.aten


def _multiply(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Prefers oneDNN, as torch's own choice, MKL, is 2 to 4 times slower on AMD's processors."""
    is_large = weight.numel() >= MIN_ONEDNN_ELEMENTS and inputs.ndim > 1 and inputs.numel() > 0
    is_plain = inputs.is_cpu and inputs.dtype == weight.dtype and not torch.is_grad_enabled()
    is_plain &= inputs.shape[-1:] == weight.shape[1:]  # Only torch's own error would say so.
    if is_large and is_plain and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs, weight, None, "none", [], ""
        )
        return product
    return functional.linear(inputs, weight)


def _pieces(tensor: Tensor) -> list[Rows]:
    step = max(1, CHUNK_ELEMENTS // tensor.cols)
    return [Rows(tensor, top, min(top + step, tensor.rows)) for top in range(0, tensor.rows, step)]


@dataclass
class Loader:
    """A loader reads the weights of one model, and multiplies by them."""

    pool: Pool
    device: torch.device
    resident: bool
    """A resident loader keeps each weight once it has been read."""

    prefetcher: Prefetcher | None = None
    """Without a prefetcher, all threads read rows when they are needed."""

    on_input: Callable[[str, torch.Tensor], None] | None = None
    """This is called with each linear layer's weight name and input."""

    unrounded: set[str] = field(default_factory=set)
    """A runtime rounds these weights' inputs, but they were not used as linear layers here."""

    kept: dict[Tensor, torch.Tensor] = field(default_factory=dict)
    _static_scales: dict[InputQuantization, float] = field(default_factory=dict)

    def whole(self, tensor: Tensor) -> torch.Tensor:
        values = self.kept.get(tensor)
        if values is None:
            if self.prefetcher and tensor.is_float and tensor.stored_bytes:
                parts = list(self.prefetcher.fetch(_pieces(tensor)))
                values = (parts[0] if len(parts) == 1 else torch.cat(parts)).view(tensor.shape)
            else:
                values = load_tensor(tensor, F32, self.pool).to(self.device)
            if self.resident:
                self.kept[tensor] = values
        return values

    def expect(self, parameters: Iterable[Any]) -> None:
        """Starts to fetch these parameters, except experts, as any of them may stay unused."""
        if self.prefetcher:
            matrices = (p.contents.matrices for p in parameters if _is_stored(p, 2))
            parts = (part for (matrix,) in matrices for part in matrix if part not in self.kept)
            dense = (part for part in parts if not expert_stack_of(part.name))
            self.prefetcher.expect([piece for part in dense for piece in _pieces(part)])

    def _fetch(self, pieces: Sequence[Rows]) -> Iterator[torch.Tensor]:
        if self.prefetcher:
            return self.prefetcher.fetch(pieces)
        parts = (RowRange(t.name, (stop - start, t.cols), t, start) for t, start, stop in pieces)
        return (load_tensor(part, F32, self.pool).to(self.device) for part in parts)

    def linear(self, inputs: torch.Tensor, weight: Tensor) -> torch.Tensor:
        if self.on_input:
            self.on_input(weight.name, inputs)
        if scheme := weight.encoding.inputs:
            if scheme.static_scale and scheme not in self._static_scales:
                self._static_scales[scheme] = scheme.static_scale()
            inputs = round_inputs(inputs, scheme, self._static_scales.get(scheme))
        if self.resident or len(pieces := _pieces(weight)) == 1:
            return _multiply(inputs, self.whole(weight))
        outputs = inputs.new_empty((*inputs.shape[:-1], weight.rows))
        for piece, rows in zip(pieces, self._fetch(pieces), strict=True):
            outputs[..., piece.start : piece.stop] = _multiply(inputs, rows)
        return outputs

    def look_up(self, ids: torch.Tensor, table: Tensor) -> torch.Tensor:
        # On a GPU, torch's own check of this would leave the device unusable.
        if not 0 <= int(ids.min()) <= int(ids.max()) < table.rows:
            raise CannotRun(f"{table.name} has no row {int(ids.max())}")
        if self.resident:
            return functional.embedding(ids, self.whole(table))
        pieces = _pieces(table)
        step = pieces[0].stop
        outputs = torch.empty((*ids.shape, table.cols), device=ids.device)
        chunks = ids // step
        used = chunks.unique().tolist()
        for chunk, rows in zip(used, self._fetch([pieces[n] for n in used]), strict=True):
            inside = chunks == chunk
            outputs[inside] = rows[ids[inside] % step]
        return outputs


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

    @staticmethod
    def __new__(cls: Any, contents: _Contents, shape: Sequence[int]) -> "LazyWeight":
        weight: LazyWeight = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=torch.float32, device=contents.loader.device
        )
        weight.contents = contents
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({self.contents.matrices[0][0].name}, {tuple(self.shape)})"

    def materialize(self, to_change: bool = False) -> torch.Tensor:
        contents = self.contents
        if contents.changed is not None:
            return contents.changed
        parts = [part for matrix in contents.matrices for part in matrix]
        contents.loader.unrounded |= {part.name for part in parts if part.encoding.inputs}
        pieces = [contents.loader.whole(part) for part in parts]
        values = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        if contents.is_transposed:
            values = values.reshape(self.shape[0], -1, self.shape[1]).mT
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


def lazy_stack(stack: Stack, loader: Loader) -> LazyWeight:
    return LazyWeight(_Contents(loader, stack.experts, stack.is_transposed), stack.shape)


def move_to(module: torch.nn.Module, loader: Loader, device: torch.device) -> None:
    """Does the work of `module.to(device)` without reading every weight."""
    loader.device = device
    loader.kept.clear()
    moved: dict[torch.Tensor, torch.Tensor] = {}
    for holder in module.modules():
        for name, old in [*holder._parameters.items(), *holder._buffers.items()]:
            if old is None:
                continue
            if old not in moved:  # Tied weights stay one.
                is_lazy = isinstance(old, LazyWeight) and old.contents.changed is None
                # A lazy weight is on the device that its loader had when it was made.
                new = old.detach() if is_lazy else old.detach().clone().to(device)
                is_parameter = name in holder._parameters
                moved[old] = torch.nn.Parameter(new, requires_grad=False) if is_parameter else new
            setattr(holder, name, moved[old])


def _is_stored(weight: Any, axes: int, or_transposed: bool = False) -> bool:
    return (
        isinstance(weight, LazyWeight)
        and weight.contents.changed is None
        and weight.ndim == axes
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


def _embedding(input: Any, weight: Any, max_norm: Any = None, **_: Any) -> Any:
    if not _is_stored(weight, 2) or max_norm is not None or len(weight.contents.matrices[0]) > 1:
        return None
    return weight.contents.loader.look_up(input, weight.contents.matrices[0][0])


def _index(weight: Any, index: Any) -> Any:
    if index is Ellipsis:
        return weight
    is_number = type(index) is int or (type(index) is torch.Tensor and index.ndim == 0)
    if not _is_stored(weight, 3) or not is_number:
        return None
    matrix = weight.contents.matrices[int(index)]
    return LazyWeight(_Contents(weight.contents.loader, [matrix]), weight.shape[1:])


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
    functional.embedding: _embedding,
    torch.Tensor.__getitem__: _index,
    torch.bmm: _batched_product,
    torch.stack: _stack,
    torch.cat: _concatenate,
}
