"""Settings of a whole process, that make it start sooner and run units faster."""

import ctypes
import gc
import os

# By default glibc hands each band's memory back to the kernel, and the next band faults it in anew.
# Each of its variables has the number by which `mallopt` knows it, and the size that we want.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": (-3, 32 << 20),
    "MALLOC_TRIM_THRESHOLD_": (-1, 32 << 20),
}
# OpenMP's threads otherwise spin for long while they wait, and starve the job in the next slot.
_SHARE_CORES = {"GOMP_SPINCOUNT": "10000", "OPENBLAS_NUM_THREADS": "1"}


def begin_loading() -> None:
    gc.disable()  # Imports leave little garbage.
    # To look for plugins, pydantic reads the metadata of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")


def finish_loading() -> None:
    """Spares the collector all that has been imported, now and when the process ends."""
    gc.freeze()
    gc.enable()


def tune_libraries() -> None:
    """Must come before numpy and torch, which read their variables as they load."""
    for name, value in _SHARE_CORES.items():
        os.environ.setdefault(name, value)
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for name, (parameter, size) in _KEEP_FREED_MEMORY.items():
            if name not in os.environ:
                mallopt(parameter, size)
