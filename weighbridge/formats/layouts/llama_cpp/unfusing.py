"""Brings the forms that one layer may be stored in to the one that the rules describe."""

from collections.abc import Callable

import numpy as np

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.views import PickedRows, coarsest_encoding
from weighbridge.formats.layouts.llama_cpp.rules import Renamer
from weighbridge.formats.layouts.llama_cpp.transforms import split_rows
from weighbridge.formats.schemes.ggml import GgmlTensor, ScaledWeight, move_rows, stack_matrices
from weighbridge_kernels.dtypes import F32, Array, DType


def fold_scales(renamer: Renamer, is_claimed: Callable[[str], bool]) -> None:
    """Multiplies each `X.scale` into `X.weight`, unless the family has a place for it."""
    stored = renamer.unclaimed
    for name in [name for name in stored if name.endswith(".scale")]:
        weight = stored.get(name.removesuffix("scale") + "weight")
        is_own = is_claimed(name.split(".", 2)[-1])
        if isinstance(weight, GgmlTensor) and weight.is_float and not is_own:
            scales = stored.pop(name)
            experts = weight.shape[0] if len(weight.shape) == 3 else 1
            if not scales.is_float or scales.rows * scales.cols not in (1, experts):
                raise renamer.wrong_shape(scales, "one scale, or one for each expert")
            stored[weight.name] = ScaledWeight(weight, scales)


def split_qkv(renamer: Renamer, prefix: str) -> None:
    """Splits what llama.cpp's `--fuse-qkv` joins."""
    stored, sizes = renamer.unclaimed, renamer.sizes
    if f"{prefix}attn_q.weight" in stored or "kv_heads" not in sizes:
        return
    heads = {"q": sizes["heads"], "k": sizes["kv_heads"], "v": sizes["kv_heads"]}
    for suffix, axes in (("weight", 2), ("bias", 1)):
        if fused := stored.pop(f"{prefix}attn_qkv.{suffix}", None):
            if len(fused.shape) != axes or fused.shape[0] % sum(heads.values()):
                raise renamer.wrong_shape(fused, f"the rows of {sum(heads.values())} heads")
            head = fused.shape[0] // sum(heads.values())
            rows = {f"{prefix}attn_{layer}.{suffix}": n * head for layer, n in heads.items()}
            stored |= split_rows(fused, rows)


def split_gate_and_up(renamer: Renamer, prefix: str) -> None:
    """Splits what llama.cpp's `--fuse-gate-up-exps` joins."""
    stored = renamer.unclaimed
    if fused := stored.pop(f"{prefix}ffn_gate_up_exps.weight", None):
        if len(fused.shape) != 3 or fused.shape[1] % 2 or 0 in fused.shape:
            raise renamer.wrong_shape(fused, "[experts, 2 * width, hidden]")
        for half, layer in enumerate(("gate", "up")):
            stored[f"{prefix}ffn_{layer}_exps.weight"] = _half_of_each_expert(fused, half)


def _half_of_each_expert(fused: Tensor, half: int) -> Tensor:
    experts, rows, hidden = fused.shape
    picked = np.arange(rows).reshape(2, -1)[half]
    return move_rows(fused, (experts, rows // 2, hidden), lambda own: PickedRows(own, rows, picked))


def stack_experts(renamer: Renamer, prefix: str) -> None:
    """Mixtral files from before April 2024 have a tensor for each expert."""
    stored = renamer.unclaimed
    for layer in ("gate", "up", "down"):
        experts: list[Tensor] = []
        while expert := stored.pop(f"{prefix}ffn_{layer}.{len(experts)}.weight", None):
            experts.append(expert)
            if len(expert.shape) != 2 or expert.shape != experts[0].shape or not expert.is_float:
                raise renamer.wrong_shape(expert, "float matrices of one shape for all experts")
        if experts:
            name = f"{prefix}ffn_{layer}_exps.weight"
            stored[name] = stack_matrices(name, experts)


def join_keys_and_values(renamer: Renamer, prefix: str) -> None:
    """Newer DeepSeek files store kv_b_proj as two tensors, and some store both forms."""
    stored, sizes = renamer.unclaimed, renamer.sizes
    names = [f"{prefix}attn_{layer}_b.weight" for layer in "kv"]
    if "nope" not in sizes or not all(name in stored for name in names):
        return
    keys, values = (stored.pop(name) for name in names)
    if (name := f"{prefix}attn_kv_b.weight") in stored:
        return
    for tensor, axes in ((keys, "heads kv_rank nope"), (values, "heads value kv_rank")):
        needed = [sizes[axis] for axis in axes.split()]
        if list(tensor.shape) != needed or not tensor.is_float:
            raise renamer.wrong_shape(tensor, f"{needed} floats")
    stored[name] = _JoinedKeysAndValues(name, keys, values)


class _JoinedKeysAndValues(Tensor):
    """Makes DeepSeek's kv_b_proj of keys [heads, rank, nope] and values [heads, value, rank]."""

    def __init__(self, name: str, keys: Tensor, values: Tensor) -> None:
        heads, rank, nope = keys.shape
        self._head_rows = nope + values.shape[1]
        super().__init__(
            name,
            (heads * self._head_rows, rank),
            keys.dtype if keys.dtype == values.dtype else F32,
            coarsest_encoding([keys, values]),
            keys.stored_bytes + values.stored_bytes,
            keys.remote,
        )
        self._parts = keys, values

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        first, last = start // self._head_rows, -(-stop // self._head_rows)
        keys, values = (
            part.read(first * part.shape[1], last * part.shape[1], dtype).reshape(
                last - first, *part.shape[1:]
            )
            for part in self._parts
        )
        rows = np.concatenate([keys.transpose(0, 2, 1), values], axis=1).reshape(-1, self.cols)
        skipped = first * self._head_rows
        return np.ascontiguousarray(rows[start - skipped : stop - skipped])
