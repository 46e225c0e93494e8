"""Starts the unit process of a job that has no server, before the command is even parsed."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from weighbridge_workers.unit_process import UnitProcess


@contextmanager
def early_unit_process() -> Iterator["UnitProcess"]:
    """Loads what both processes need once. Each then loads the rest while the other does."""
    from weighbridge_workers.tuning import begin_loading
    from weighbridge_workers.unit_process import UnitProcess

    begin_loading()
    import_module("weighbridge.stages.protocol")
    process = UnitProcess()
    process.fork()
    try:
        yield process
    finally:
        process.stop()
