"""The tensor-parallel sizes at which a runtime can split a quantized model's layers."""

import math
from collections.abc import Iterable, Iterator

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.families.catalog import is_diffusers
from weighbridge.families.experts import expert_stack_of
from weighbridge.families.fusion import (
    SPLIT_BY_COLUMNS,
    SPLIT_BY_ROWS,
    ends_fused_matrix,
    fused_groups,
    layer_name,
)
from weighbridge_kernels.blocks import Block

_LARGEST_SIZE = 128


def misaligned_layer(source: Checkpoint, weights: Iterable[Tensor], block: Block) -> Tensor | None:
    """Returns a layer whose rows end inside a block, where the next one's have to begin."""
    for group in fused_groups(weights):
        for weight in group if len(group) > 1 else ():
            is_followed = not ends_fused_matrix(weight) or expert_stack_of(weight.name)
            if is_followed and weight.rows % block[0]:
                return weight
        if layer_name(group[0]) == "gate_up_proj" and group[0].rows // 2 % block[0]:
            return group[0]
        if any(rows % block[0] for rows in _mamba_parts(source, group[0])[:2]):
            return group[0]
    return None


def _mamba_parts(source: Checkpoint, weight: Tensor) -> tuple[int, ...]:
    """Returns the rows of Mamba 2's gate, B and time steps, which its `in_proj` holds fused."""
    if layer_name(weight) != "in_proj":
        return ()
    mixer = weight.name.removesuffix("in_proj.weight")
    names = ("out_proj.weight", "conv1d.weight", "dt_bias")
    output, convolution, bias = (source.tensors.get(mixer + name) for name in names)
    if not (output and convolution and bias):
        return ()
    return output.cols, (convolution.shape[0] - output.cols) // 2, bias.cols


def tensor_parallel_sizes(
    source: Checkpoint, weights: list[Tensor], block: Block
) -> list[int] | None:
    """Returns the sizes that split no `block` by vLLM's rules, or None if those do not apply."""
    heads = source.setting("num_attention_heads")
    kv_heads = source.setting("num_key_value_heads", heads)
    if not all(type(count) is int and count > 0 for count in (heads, kv_heads)):
        return None
    if is_diffusers(source):
        return None
    if misaligned_layer(source, weights, block):
        return []
    splits = {split for weight in weights for split in _splits(weight, block, heads, kv_heads)}
    groups = source.setting("mamba_n_groups") or source.setting("n_groups")
    for gate, state, steps in filter(None, (_mamba_parts(source, weight) for weight in weights)):
        most = groups if type(groups) is int and groups > 0 else 1
        splits |= {(math.gcd(gate, steps), block[0], _LARGEST_SIZE), (state, block[0], most)}

    def fits(size: int) -> bool:
        if heads % size or (kv_heads % size and size % kv_heads):
            return False
        return all(length % (min(size, most) * unit) == 0 for length, unit, most in splits)

    return [1, *filter(fits, range(2, _LARGEST_SIZE + 1))] if splits else None


def _splits(
    weight: Tensor, block: Block, heads: int, kv_heads: int
) -> Iterator[tuple[int, int, int]]:
    """Yields a length, the unit that each rank's part must be a multiple of, and the most parts."""
    layer = layer_name(weight)
    if layer in SPLIT_BY_ROWS:
        yield weight.rows, block[0], _LARGEST_SIZE
    elif layer in SPLIT_BY_COLUMNS:
        yield weight.cols, block[1], _LARGEST_SIZE
    elif layer in ("k_proj", "v_proj"):  # beyond one head each, ranks hold copies
        yield weight.rows, block[0], kv_heads
    elif layer in ("gate_up_proj", "in_proj_ba"):
        yield weight.rows // 2, block[0], _LARGEST_SIZE
    elif layer == "qkv_proj":
        head_size = weight.rows // (heads + 2 * kv_heads)
        yield heads * head_size, block[0], _LARGEST_SIZE
        yield kv_heads * head_size, block[0], kv_heads
