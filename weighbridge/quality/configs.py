"""What can be said of a config without building its model."""

import math
import re
from typing import Any

from weighbridge.checkpoint import CONFIG_NAME, Checkpoint
from weighbridge.families.catalog import CAUSAL, text_family_of
from weighbridge.report import Finding

_LAYER = re.compile(r"(?:(?:model|language_model|transformer)\.)+(?:layers|h)\.(\d{1,6})\.")
# Layers for multi-token prediction follow those that the config counts.
_OF_PREDICTION_LAYERS = re.compile(r"nextn|mtp")
# Every family and every exporter means the same by these.
_COMPARED = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "rms_norm_eps",
    "rope_theta",
)


def check_layer_count(checkpoint: Checkpoint) -> list[Finding]:
    """transformers runs a model that has too many layers, and only logs that it left some out."""
    declared = checkpoint.setting("num_hidden_layers") or checkpoint.setting("n_layer")
    stored = {int(found[1]) for name in checkpoint.tensors if (found := _LAYER.match(name))}
    # LongCat has both settings, and counts half layers in one.
    is_plain = text_family_of(checkpoint) in CAUSAL and not checkpoint.setting("num_layers")
    if not (is_plain and stored and isinstance(declared, int)) or len(stored) == declared:
        return []
    if len(stored) > declared and _OF_PREDICTION_LAYERS.search(str(checkpoint.config)):
        return []
    message = f"{CONFIG_NAME} calls for {declared} layers, and {checkpoint.uri} holds {len(stored)}"
    return [Finding(severity="fail", code="config_mismatch", message=message)]


def compare_configs(reference: Checkpoint, candidate: Checkpoint) -> list[Finding]:
    changes = [
        f"{key} is {ours:g}, not {theirs:g}"
        for key in _COMPARED
        if (theirs := _number(reference, key))
        and (ours := _number(candidate, key))
        and not math.isclose(ours, theirs, rel_tol=1e-5)  # GGUF keeps them as float32
    ]
    if not changes:
        return []
    message = f"The config differs from the reference's ({'; '.join(changes)}); is this meant?"
    return [Finding(severity="warn", code="config_differs", message=message)]


def _number(checkpoint: Checkpoint, key: str) -> float | None:
    rope = checkpoint.setting("rope_parameters")
    value: Any = (isinstance(rope, dict) and rope.get(key)) or checkpoint.setting(key)
    return value if isinstance(value, int | float) and abs(value) < 1e300 else None
