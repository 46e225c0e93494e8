"""Keeps running models within the memory of the machine and of its GPU."""

import gc
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import psutil
import torch
from pydantic import ByteSize, ValidationError

from weighbridge.checkpoint import Checkpoint
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import WeighbridgeError
from weighbridge.runner.devices import out_of_gpu_memory
from weighbridge.runner.texts import BATCH_TOKENS
from weighbridge.storage.settings import EnvironmentSettings
from weighbridge_kernels import cgroups
from weighbridge_kernels.gpu.memory import is_out_of_gpu_memory
from weighbridge_kernels.gpu.support import is_interpreting

R = TypeVar("R")

_SMALLEST_BATCH_TOKENS = 512


class _MemorySettings(EnvironmentSettings):
    model_memory: ByteSize | None = None


@dataclass(frozen=True)
class Footprint:
    """A footprint says what a run may hold at once."""

    resident: bool
    batch_tokens: int = BATCH_TOKENS
    """A streamed model is read once for each batch."""

    chunk_logits: int = 1 << 24
    """Its head is read once for each chunk."""

    prefetch_bytes: int = 0
    block_bytes: int = 0
    """So much of a streamed block's weights is kept while several batches pass through it."""

    def smaller(self) -> "Footprint | None":
        if self.resident:
            return replace(self, resident=False)
        if self.batch_tokens <= _SMALLEST_BATCH_TOKENS:
            return None
        shrunk = self.batch_tokens // 2, self.chunk_logits // 4, self.prefetch_bytes // 4
        return Footprint(False, *shrunk, self.block_bytes // 4)


def run_within_memory(
    work: Callable[[Footprint, Callable[[float], None]], R],
    checkpoints: Sequence[Checkpoint],
    device: torch.device,
    on_progress: Callable[[float], None],
    may_keep_weights: bool,
) -> R:
    """Starts `work` again with less whenever the GPU's memory runs out. Progress never repeats."""
    reported = done = 0.0
    lock = threading.Lock()

    def advance(share: float) -> None:
        nonlocal reported, done
        with lock:
            done += share
            on_progress(max(0, done - reported))
            reported = max(reported, done)

    footprint: Footprint | None = None
    while True:
        try:
            # Even to ask for the free memory takes some.
            footprint = footprint or _first_footprint(checkpoints, device, may_keep_weights)
            return work(footprint, advance)
        except RuntimeError as error:
            if not is_out_of_gpu_memory(error):
                raise
            cause = str(error)
        # The memory is freed outside the handler, whose traceback holds the tensors.
        gc.collect()
        torch.cuda.empty_cache()
        footprint, done = footprint and footprint.smaller(), 0
        if footprint is None:
            raise out_of_gpu_memory("even for a streamed model and the smallest batch", cause)


def _first_footprint(
    checkpoints: Sequence[Checkpoint], device: torch.device, may_keep_weights: bool
) -> Footprint:
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
    resident = may_keep_weights and _fits_in_memory(checkpoints, free)
    if free is not None:
        sizes = min(1 << 28, free // 64), min(1 << 32, free // 16), free // 4
        return Footprint(resident, BATCH_TOKENS, *sizes)
    # The cores are busy with the layer in hand, so only a wait for a server is worth hiding.
    is_remote = any(tensor.remote for c in checkpoints for tensor in c.tensors.values())
    return Footprint(
        resident,
        # glibc maps anything larger anew for each chunk, which a streamed head is worth.
        chunk_logits=(1 << 23) - (1 << 12) if resident else 1 << 24,
        prefetch_bytes=1 << 27 if is_remote or is_interpreting() else 0,
        block_bytes=_available_bytes() // 8,
    )


def _fits_in_memory(checkpoints: Sequence[Checkpoint], free_on_gpu: int | None) -> bool:
    needed = sum(4 * t.rows * t.cols for c in checkpoints for t in c.tensors.values())
    try:
        if (limit := _MemorySettings().model_memory) is not None:
            return needed <= limit
    except ValidationError as error:
        given = error.errors()[0]["input"]
        message = f"WEIGHBRIDGE_MODEL_MEMORY is {given!r}; set it to a size, such as 8GB"
        raise WeighbridgeError(ErrorCode.INVALID_SETTING, message) from None
    return needed <= (spare_bytes() if free_on_gpu is None else free_on_gpu // 2)


def spare_bytes() -> int:
    """Returns half of the free memory. The rest is for activations, and for the next slot's job."""
    return _available_bytes() // 2


def _available_bytes() -> int:
    """Returns the free memory within the container's limit, past which the worker is killed."""
    free = psutil.virtual_memory().available
    return int(min(free, cgroups.memory_limit() - psutil.Process().memory_info().rss))
