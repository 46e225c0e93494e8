"""The one form in which every source is read, and from which every target is written."""

from weighbridge.checkpoint.checkpoint import CONFIG_NAME, Checkpoint, Config, Edit
from weighbridge.checkpoint.tensor import Band, Tensor

__all__ = ["CONFIG_NAME", "Band", "Checkpoint", "Config", "Edit", "Tensor"]
