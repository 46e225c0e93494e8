"""Brings the forms that one layer may be stored in to the one that the tables describe."""

import numpy as np

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.views import PickedRows
from weighbridge.formats.layouts.llama_cpp.rules import Renamer
from weighbridge.formats.layouts.llama_cpp.transforms import JoinedKeysAndValues, take_rows
from weighbridge.formats.schemes.ggml import GgmlTensor, Scaled, move_rows, stack


def fold_scales(renamer: Renamer) -> list[str]:
    """Multiplies each `X.scale` into `X.weight`. Returns the input scales, which it drops."""
    stored = renamer.unclaimed
    for name in [name for name in stored if name.endswith(".scale")]:
        weight = stored.get(name.removesuffix("scale") + "weight")
        if isinstance(weight, GgmlTensor) and weight.is_float:
            scales = stored.pop(name)
            experts = weight.shape[0] if len(weight.shape) == 3 else 1
            if not scales.is_float or scales.rows * scales.cols not in (1, experts):
                raise renamer.wrong_shape(scales, "one scale, or one for each expert")
            stored[weight.name] = Scaled(weight, scales)
    dropped = [name for name in stored if name.endswith(".input_scale")]
    for name in dropped:
        del stored[name]
    return dropped


def split_qkv(renamer: Renamer, prefix: str) -> None:
    """What llama.cpp's `--fuse-qkv` joins."""
    stored, sizes = renamer.unclaimed, renamer.sizes
    if f"{prefix}attn_q.weight" in stored or "kv_heads" not in sizes:
        return
    heads = {"q": sizes["heads"], "k": sizes["kv_heads"], "v": sizes["kv_heads"]}
    for suffix, axes in (("weight", 2), ("bias", 1)):
        if fused := stored.pop(f"{prefix}attn_qkv.{suffix}", None):
            if len(fused.shape) != axes or fused.shape[0] % sum(heads.values()):
                raise renamer.wrong_shape(fused, f"the rows of {sum(heads.values())} heads")
            head, first = fused.shape[0] // sum(heads.values()), 0
            for part, count in heads.items():
                shape = (count * head, *fused.shape[1:])
                stored[f"{prefix}attn_{part}.{suffix}"] = take_rows(fused, shape, first)
                first += count * head


def split_gate_and_up(renamer: Renamer, prefix: str) -> None:
    """What `--fuse-gate-up-exps` joins."""
    stored = renamer.unclaimed
    if fused := stored.pop(f"{prefix}ffn_gate_up_exps.weight", None):
        if len(fused.shape) != 3 or fused.shape[1] % 2 or 0 in fused.shape:
            raise renamer.wrong_shape(fused, "[experts, 2 * width, hidden]")
        for half, part in enumerate(("gate", "up")):
            stored[f"{prefix}ffn_{part}_exps.weight"] = _half_of_each_expert(fused, half)


def _half_of_each_expert(fused: Tensor, half: int) -> Tensor:
    experts, rows, hidden = fused.shape
    picked = np.arange(rows).reshape(2, -1)[half]
    return move_rows(fused, (experts, rows // 2, hidden), lambda all: PickedRows(all, rows, picked))


def stack_experts(renamer: Renamer, prefix: str) -> None:
    """Mixtral files from before April 2024 have a tensor for each expert."""
    stored = renamer.unclaimed
    for part in ("gate", "up", "down"):
        experts: list[Tensor] = []
        while expert := stored.pop(f"{prefix}ffn_{part}.{len(experts)}.weight", None):
            experts.append(expert)
            if len(expert.shape) != 2 or expert.shape != experts[0].shape or not expert.is_float:
                raise renamer.wrong_shape(expert, "float matrices of one shape for all experts")
        if experts:
            name = f"{prefix}ffn_{part}_exps.weight"
            stored[name] = stack(name, experts)


def join_keys_and_values(renamer: Renamer, prefix: str) -> None:
    """Newer DeepSeek files store kv_b_proj as two tensors, and some store both forms."""
    stored, sizes = renamer.unclaimed, renamer.sizes
    names = [f"{prefix}attn_{part}_b.weight" for part in "kv"]
    if "nope" not in sizes or not all(name in stored for name in names):
        return
    keys, values = (stored.pop(name) for name in names)
    if (name := f"{prefix}attn_kv_b.weight") in stored:
        return
    for tensor, axes in ((keys, "heads kv_rank nope"), (values, "heads value kv_rank")):
        needed = [sizes[axis] for axis in axes.split()]
        if list(tensor.shape) != needed or not tensor.is_float:
            raise renamer.wrong_shape(tensor, f"{needed} floats")
    stored[name] = JoinedKeysAndValues(name, keys, values)
