"""The one form in which every source is read, and from which every target is written."""

from weighbridge.checkpoint.checkpoint import (
    CONFIG_NAME,
    MAX_TENSORS,
    Checkpoint,
    Config,
    Edit,
    limit_tensors,
)
from weighbridge.checkpoint.tensor import Band, Tensor

__all__ = [
    "CONFIG_NAME",
    "MAX_TENSORS",
    "Band",
    "Checkpoint",
    "Config",
    "Edit",
    "Tensor",
    "limit_tensors",
]
