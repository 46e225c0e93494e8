"""The `torch` target: any checkpoint as plain floating-point weights."""

from weighbridge.blueprint import Blueprint
from weighbridge.checkpoint import Checkpoint, Config
from weighbridge.formats.pytorch.writer import pt_file
from weighbridge.formats.safetensors.writer import shard_checkpoint
from weighbridge.formats.stored import FLOAT_DTYPES, plain_dtype, plain_fate, store_plain
from weighbridge.request import TorchTarget


def design(source: Checkpoint, target: TorchTarget) -> Blueprint:
    groups, fates = [], []
    for tensor in source.tensors.values():
        if target.dtype == "auto" or not tensor.is_float:
            dtype = plain_dtype(tensor, source)
        else:
            dtype = FLOAT_DTYPES[target.dtype]
        groups.append([store_plain(tensor, dtype)])
        fates.append(plain_fate(tensor, dtype, f"stored as {dtype}"))
    config = source.config
    if config is not None and target.dtype != "auto":
        config = with_dtype(config, target.dtype)
    if target.container == "pt":
        file = pt_file("model.pt", [tensor for group in groups for tensor in group])
        return Blueprint([file], config, fates, {}, loads_without_config=True)
    files, documents = shard_checkpoint(source, groups, target.max_shard_size)
    return Blueprint(files, config, fates, documents)


def with_dtype(config: Config, dtype: str, top: bool = True) -> Config:
    changed = {
        key: with_dtype(value, dtype, top=False) if isinstance(value, dict) else value
        for key, value in config.items()
    }
    keys = [key for key in ("dtype", "torch_dtype") if str(config.get(key)) in FLOAT_DTYPES]
    if top and not keys and "model_type" in config:
        keys = ["dtype"]
    return changed | dict.fromkeys(keys, dtype)
