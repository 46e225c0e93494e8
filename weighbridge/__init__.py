"""Converts model checkpoints, and proves that the result works before it is published."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from weighbridge.errors import RejectedError, WeighbridgeError

if TYPE_CHECKING:
    from weighbridge.checkpoint import Checkpoint
    from weighbridge.client import Client
    from weighbridge.in_process import Result, convert, open_checkpoint, plan, validate
    from weighbridge.job import Event, Job, Plan
    from weighbridge.report import Report

__all__ = [
    "Checkpoint",
    "Client",
    "Event",
    "Job",
    "Plan",
    "RejectedError",
    "Report",
    "Result",
    "WeighbridgeError",
    "convert",
    "open_checkpoint",
    "plan",
    "validate",
]
_MODULES = {
    "Checkpoint": "checkpoint",
    "Client": "client",
    "Event": "job",
    "Job": "job",
    "Plan": "job",
    "Report": "report",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line and the API start without numpy.
    if name in __all__:
        return getattr(import_module(f"weighbridge.{_MODULES.get(name, 'in_process')}"), name)
    raise AttributeError(f"module 'weighbridge' has no attribute {name!r}")
