"""Finds the attention layers of a model, whose KV cache may get scales."""

import re

from weighbridge.checkpoint import Tensor
from weighbridge.families.roles import name_in_tower

_KEYS = re.compile(r"(.*\blayers\.(\d+)\.self_attn)\.(?:k_proj|qkv_proj)\.weight")


def kv_key(layer: int, part: str) -> str:
    """Returns the key of a cache's `k` or `v` among calibration's peaks."""
    return f"kv_cache.{layer}.{part}"


def attention_of(weight: Tensor) -> tuple[str, int] | None:
    """Returns the attention module and the layer of the projection that makes a layer's keys."""
    found = _KEYS.fullmatch(weight.name)
    return (found[1], int(found[2])) if found and not name_in_tower(weight.name) else None
