"""Reads and changes what a model's config says of its dtype and of its quantization."""

from typing import Any

from weighbridge.checkpoint.checkpoint import Checkpoint, Config
from weighbridge_kernels.dtypes import BF16, F16, F32, DType

FLOAT_DTYPES = {"bfloat16": BF16, "float16": F16, "float32": F32}
EXPERT_DTYPE = "expert_dtype"


def model_dtype(checkpoint: Checkpoint) -> DType:
    name = checkpoint.setting("dtype") or checkpoint.setting("torch_dtype")
    return FLOAT_DTYPES.get(str(name), BF16)


def with_dtype(config: Config, dtype: str, top: bool = True) -> Config:
    changed = {
        key: with_dtype(value, dtype, top=False) if isinstance(value, dict) else value
        for key, value in config.items()
    }
    keys = [key for key in ("dtype", "torch_dtype") if str(config.get(key)) in FLOAT_DTYPES]
    if top and not keys and "model_type" in config:
        keys = ["dtype"]
    return changed | dict.fromkeys(keys, dtype)


def split_quantization(whole: Config) -> tuple[Config, Any]:
    """Returns the config without what it says of quantization, in any place, and then that."""
    config = dict(whole)
    found = [config.pop("quantization_config", None), config.pop("compression_config", None)]
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = dict(config["text_config"])
        found.append(config["text_config"].pop("quantization_config", None))
    if any(found):
        config.pop(EXPERT_DTYPE, None)
    return config, next(filter(None, found), {})
