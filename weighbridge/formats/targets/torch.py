"""The `torch` target writes plain floating-point weights, or keeps a GGUF's blocks packed."""

from weighbridge.checkpoint import Checkpoint
from weighbridge.checkpoint.config import FLOAT_DTYPES, with_dtype
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.job import Action
from weighbridge.contract.targets import TorchTarget
from weighbridge.families.precision import precision_rule
from weighbridge.formats.containers.pytorch.writer import pt_file
from weighbridge.formats.containers.safetensors.writer import shard_checkpoint
from weighbridge.formats.layouts import gguf_blocks
from weighbridge.writing.blueprint import Blueprint
from weighbridge.writing.stored import fate, plain_dtype, plain_fate, plan_tensors, store_plain
from weighbridge_kernels.dtypes import F32


def design(source: Checkpoint, target: TorchTarget) -> Blueprint:
    _check_source(source, target)
    types, groups, fates = [], [], []
    keeps_precision = precision_rule(source)
    for tensor in source.tensors.values():
        if target.packed and gguf_blocks.stays_packed(tensor):
            label, data = plan_tensors(gguf_blocks.store_packed, tensor)
            types.append(label)
            groups.append([data])
            fates.append(fate(tensor, Action.PACK, f"kept as {tensor.type.name}"))
            continue
        if target.dtype == "auto" or not tensor.is_float:
            dtype = plain_dtype(tensor, source, as_stored=target.packed)
        elif plain_dtype(tensor, source) == F32 and keeps_precision(tensor.name):
            dtype = F32
        else:
            dtype = FLOAT_DTYPES[target.dtype]
        groups.append(plan_tensors(store_plain, tensor, dtype))
        fates.append(plain_fate(tensor, dtype, f"stored as {dtype}"))
    config = source.config
    if config is not None and target.dtype != "auto":
        config = with_dtype(config, target.dtype)
    if types:
        # A loader must know the type of every part of a fused layer before it takes the first.
        groups.insert(0, types)
        config = config and config | {"quantization_config": gguf_blocks.QUANTIZATION_CONFIG}
    if target.container == "pt":
        file = pt_file("model.pt", [tensor for group in groups for tensor in group])
        return Blueprint([file], config, fates, {}, "pytorch", loads_without_config=True)
    files, index = shard_checkpoint(source, groups, target.max_shard_size)
    format = gguf_blocks.GgufBlocks.method if types else "safetensors"
    return Blueprint(files, config, fates, index, format, loads_without_config=target.packed)


def _check_source(source: Checkpoint, target: TorchTarget) -> None:
    for option, is_set, formats in (
        ("packed", target.packed, ("gguf", "gguf-blocks")),
        ("names", target.names == "stored", ("gguf",)),
    ):
        if is_set and source.format not in formats:
            raise RequestError(
                ErrorCode.INVALID_REQUEST,
                f"target.{option}: this is for GGUF, and {source.uri} is {source.format}; drop it",
            )
