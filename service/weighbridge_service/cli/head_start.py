"""Starts the unit process of a job that has no server, before the command is even parsed."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from weighbridge_workers.unit_process import UnitProcess


@contextmanager
def early_unit_process() -> Iterator["UnitProcess"]:
    """Loads what both processes need once. Each then loads the rest while the other does."""
    gc.disable()  # Imports leave little garbage. `finish_loading` turns it on again.
    # To look for plugins, pydantic reads the metadata of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    from weighbridge_workers.unit_process import UnitProcess

    import_module("weighbridge.stages.protocol")
    process = UnitProcess()
    process.fork()
    try:
        yield process
    finally:
        process.stop()
