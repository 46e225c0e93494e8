"""A model's cache as the place where keys, after their rotation, and values are seen or rounded."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from weighbridge.checkpoint import Checkpoint
from weighbridge.torch.qdq import round_inputs

KvHook = Callable[[int, str, torch.Tensor], torch.Tensor]
"""Gets a layer's number, `k` or `v`, and the states. It gives those that attention is to use."""


def hooked_cache(config: Any, hook: KvHook, keeps_states: bool) -> Any:
    """One pass over whole windows needs nothing kept, and so takes no memory for each layer."""
    cache: Any = transformers.DynamicCache(config=config)
    keep = cache.update

    def update(keys: Any, values: Any, layer_idx: int, *rest: Any, **options: Any) -> Any:
        states = hook(layer_idx, "k", keys), hook(layer_idx, "v", values)
        return keep(*states, layer_idx, *rest, **options) if keeps_states else states

    cache.update = update
    return cache


def rounding_hook(checkpoint: Checkpoint) -> KvHook | None:
    scales = {key: float(scale.read().item()) for key, scale in checkpoint.kv_scales.items()}
    if not scales or (rounding := checkpoint.rules.kv_rounding) is None:
        return None

    def rounded(layer: int, part: str, states: torch.Tensor) -> torch.Tensor:
        scale = scales.get((layer, part))
        return states if scale is None else round_inputs(states, rounding, scale)

    return rounded
