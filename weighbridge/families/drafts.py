"""Finds the draft layers, with which a server predicts several tokens at a time (MTP)."""

import re

from weighbridge.checkpoint import Checkpoint

_SETTING = re.compile(r"nextn|mtp")
_OWN_MODULE = re.compile(r"(^|\.)mtp(_\w+)?\.")
_DECODER_LAYER = re.compile(r"(?:(?:model|language_model)\.)+layers\.(\d{1,6})\.")


def declares_drafts(checkpoint: Checkpoint) -> bool:
    return bool(_SETTING.search(str(checkpoint.config)))


def is_past_last_layer(checkpoint: Checkpoint, name: str) -> bool:
    layer, count = _DECODER_LAYER.match(name), checkpoint.setting("num_hidden_layers")
    return bool(layer and type(count) is int and int(layer[1]) >= count)


def draft_tensors(checkpoint: Checkpoint) -> set[str]:
    """They have a module of their own, or follow the layers that the config counts."""
    may_follow = declares_drafts(checkpoint)
    return {
        name
        for name in checkpoint.tensors
        if ("mtp" in name and _OWN_MODULE.search(name))
        or (may_follow and is_past_last_layer(checkpoint, name))
    }
