"""Tells a fault of the model from a fault of ours or of the machine, which is never a verdict."""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from weighbridge.contract.errors import RunError, WeighbridgeError
from weighbridge_kernels.gpu.memory import is_out_of_gpu_memory

_MODEL_LIBRARIES = (
    "transformers",
    "diffusers",
    "compressed_tensors",
    "tokenizers",
    "huggingface_hub",
)
# torch has one class for most errors, so only their words tell those that the model's sizes cause.
_SIZE_WORDS = re.compile(
    r"(?i)size|shape|stride|dimension|length|channels|out of (range|bounds)|state_dict|conversion"
)
_MACHINE_WORDS = re.compile(
    r"(?i)cuda|cublas|dnn|nccl|triton|\b(hip|mps|xpu|mkl)\b|device|driver|memory|alloc|buffer size"
    r"|workspace|primitive|thread|shared (library|object)|\bdisk\b"
)


class CannotRun(Exception):
    """The message is a clause that says why a model cannot be run here."""


class UnknownClassError(CannotRun):
    """No installed library has a class for the model, which is no fault of the model's."""


@contextmanager
def attempt(clause: str) -> Iterator[None]:
    """Raises `CannotRun` if the model's files are at fault, and `RunError` if anything else is."""
    try:
        yield
    except (WeighbridgeError, CannotRun, MemoryError):
        raise
    except Exception as error:
        if is_out_of_gpu_memory(error):
            raise
        if "DefaultCPUAllocator" in str(error):  # On the CPU, torch has no class for it.
            raise MemoryError(str(error)) from error
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        if _is_fault_of_model(error):
            raise CannotRun(f"{clause} ({cause})") from error
        raise RunError(f"running the model failed ({cause})") from error
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # `tokenizers` panics on some broken files.
            raise
        raise CannotRun(f"{clause} ({error})") from error


def lacks_library(error: BaseException | None) -> bool:
    """Returns whether the first cause of the error is a library that is not installed."""
    return error is not None and (isinstance(error, ImportError) or lacks_library(error.__cause__))


def _is_fault_of_model(error: Exception) -> bool:
    """A model is at fault only where its library objects, or its sizes do not fit each other."""
    if isinstance(error, OSError) and error.errno is not None:
        return False
    if type(error) is Exception:  # Only `tokenizers` raises these, from its native code.
        return True
    if type(error) is RuntimeError or type(error).__module__.startswith("torch"):
        return bool(_SIZE_WORDS.search(str(error))) and not _MACHINE_WORDS.search(str(error))
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in _MODEL_LIBRARIES:
            return True
        # The search passes over libraries that the model's library may have called.
        is_library = package in sys.stdlib_module_names or "-packages" in frame.f_code.co_filename
        if package.startswith("weighbridge") or not is_library:
            return False
    return False
