"""Converts model checkpoints, and proves that the result works before it is published."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from weighbridge.contract.errors import WeighbridgeError
from weighbridge.contract.job import Event, Job, Plan
from weighbridge.contract.report import RejectedError, Report

if TYPE_CHECKING:
    from weighbridge.checkpoint.checkpoint import Checkpoint
    from weighbridge.client import Client
    from weighbridge.stages.in_process import Result, convert, open_checkpoint, plan, validate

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


def __getattr__(name: str) -> Any:
    # These load on first use, as a program that only calls `Client` is promised no numpy.
    if name not in __all__:
        raise AttributeError(f"module 'weighbridge' has no attribute {name!r}")
    module = {"Checkpoint": "checkpoint", "Client": "client"}.get(name, "stages.in_process")
    return getattr(import_module(f"weighbridge.{module}"), name)
