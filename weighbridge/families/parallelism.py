"""The tensor-parallel sizes at which a runtime can split a quantized model's layers."""

import re
from collections.abc import Iterable, Iterator

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.families.catalog import is_diffusers
from weighbridge.families.experts import expert_stack_of
from weighbridge.families.fusion import ends_fused_matrix, fused_groups
from weighbridge_kernels.blocks import Block

_LARGEST_SIZE = 128
_SPLIT_BY_ROWS = {"q_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj", "w1", "w3", "fc1"}
_SPLIT_BY_ROWS |= {"dense_h_to_4h", "fc_in", "c_fc", "query_key_value"}
_SPLIT_BY_COLUMNS = {"o_proj", "out_proj", "down_proj", "w2", "fc2"}
_SPLIT_BY_COLUMNS |= {"dense", "dense_4h_to_h", "fc_out", "c_proj"}
_LAYER = re.compile(r"(\w+)\.weight$")


def misaligned_layer(weights: Iterable[Tensor], block: Block) -> Tensor | None:
    """One whose rows end inside a block, where a runtime needs the next layer's to begin."""
    for group in fused_groups(weights):
        for weight in group if len(group) > 1 else ():
            is_followed = not ends_fused_matrix(weight) or expert_stack_of(weight.name)
            if is_followed and weight.rows % block[0]:
                return weight
        if group[0].name.endswith(".gate_up_proj.weight") and group[0].rows // 2 % block[0]:
            return group[0]
    return None


def tensor_parallel_sizes(
    source: Checkpoint, weights: list[Tensor], block: Block
) -> list[int] | None:
    """By vLLM's rules, for scales that each cover a `block`. None where those do not apply."""
    heads = source.setting("num_attention_heads")
    kv_heads = source.setting("num_key_value_heads", heads)
    if not all(type(count) is int and count > 0 for count in (heads, kv_heads)):
        return None
    if is_diffusers(source):
        return None
    if misaligned_layer(weights, block):
        return []
    splits = {split for weight in weights for split in _splits(weight, block, heads, kv_heads)}

    def fits(size: int) -> bool:
        if heads % size or (kv_heads % size and size % kv_heads):
            return False
        return all(length % (min(size, most) * unit) == 0 for length, unit, most in splits)

    return [1, *filter(fits, range(2, _LARGEST_SIZE + 1))] if splits else None


def _splits(
    weight: Tensor, block: Block, heads: int, kv_heads: int
) -> Iterator[tuple[int, int, int]]:
    """A length, the unit that each rank's part must be a multiple of, and the most parts."""
    found = _LAYER.search(weight.name)
    layer = found[1] if found else ""
    if layer in _SPLIT_BY_ROWS:
        yield weight.rows, block[0], _LARGEST_SIZE
    elif layer in _SPLIT_BY_COLUMNS:
        yield weight.cols, block[1], _LARGEST_SIZE
    elif layer in ("k_proj", "v_proj"):  # beyond one head each, ranks hold copies
        yield weight.rows, block[0], kv_heads
    elif layer == "gate_up_proj":
        yield weight.rows // 2, block[0], _LARGEST_SIZE
    elif layer == "qkv_proj":
        head_size = weight.rows // (heads + 2 * kv_heads)
        yield heads * head_size, block[0], _LARGEST_SIZE
        yield kv_heads * head_size, block[0], kv_heads
