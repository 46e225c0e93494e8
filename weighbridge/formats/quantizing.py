"""What all quantizing targets share: linear layers are encoded, and the rest is kept."""

from collections.abc import Callable, Sequence

from weighbridge.blueprint import Blueprint
from weighbridge.checkpoint import CONFIG_NAME, Checkpoint, Config
from weighbridge.errors import CheckpointError
from weighbridge.families.fusion import fused_groups
from weighbridge.families.selection import select_weights, unquantized_modules
from weighbridge.formats.safetensors.writer import Documents, shard_checkpoint
from weighbridge.formats.stored import StoredTensor, fate, plain_dtype, plain_fate, store_plain
from weighbridge.request import QuantizingTarget
from weighbridge.tensor import Tensor


def design_quantized(
    source: Checkpoint,
    target: QuantizingTarget,
    store: Callable[[Tensor, Sequence[Tensor]], list[StoredTensor]],
    quantization_config: Callable[[list[str]], Config],
    documents: Documents,
    head_by_default: bool = False,
) -> Blueprint:
    """`store` gets a weight and its fused group; `quantization_config`, the modules left out."""
    if source.config is None:
        raise CheckpointError(
            "missing_config",
            f"{source.uri} has no {CONFIG_NAME}, and no runtime loads quantized weights without "
            "one; put it beside the weights, or set `config_from`",
        )
    kept = select_weights(source, target.skip, target.quantize_lm_head, head_by_default)
    groups, fates = [], []
    for group in fused_groups(source.tensors.values()):
        stored = []
        for tensor in group:
            if tensor.name in kept:
                dtype = plain_dtype(tensor, source)
                stored.append(store_plain(tensor, dtype))
                fates.append(plain_fate(tensor, dtype, kept[tensor.name]))
            else:
                stored += store(tensor, group)
                fates.append(fate(tensor, "quantize", "a linear layer"))
        groups.append(stored)
    files, index = shard_checkpoint(source, groups, target.max_shard_size)
    declared = quantization_config(unquantized_modules(source, kept))
    config = source.config | {"quantization_config": declared}
    return Blueprint(files, config, fates, documents | index)
