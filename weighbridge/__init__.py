"""Converts model checkpoints, and proves that the result works before it is published."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from weighbridge.errors import RejectedError, WeighbridgeError

if TYPE_CHECKING:
    from weighbridge.client import Client
    from weighbridge.in_process import convert, open_checkpoint, plan, validate

__all__ = [
    "Client",
    "RejectedError",
    "WeighbridgeError",
    "convert",
    "open_checkpoint",
    "plan",
    "validate",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line and the API start without numpy.
    if name in __all__:
        home = "client" if name == "Client" else "in_process"
        return getattr(import_module(f"weighbridge.{home}"), name)
    raise AttributeError(f"module 'weighbridge' has no attribute {name!r}")
