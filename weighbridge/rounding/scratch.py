"""Holds activations in memory up to a budget, and beyond that in temporary files."""

import itertools
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import TransientError
from weighbridge.runner.memory import spare_bytes

T = TypeVar("T")

MEMORY_BYTES = 1 << 30


class Held:
    """This holds a tensor, or a tuple with some. Its room is freed when it is dropped."""

    def __init__(self, value: Any = None, path: Path | None = None) -> None:
        self._value, self._path = value, path
        self._versions = _versions(value)

    def get(self) -> Any:
        return torch.load(self._path, weights_only=True) if self._path else self._value

    @property
    def is_intact(self) -> bool:
        """Returns whether nothing has written to the tensors since they were put here."""
        return _versions(self._value) == self._versions


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _versions(value: Any) -> list[int]:
    return [tensor._version for tensor in _tensors(value)]


class Scratch:
    """Where a tensor is held never changes its bits, so the budget does not change a result."""

    def __init__(self, folder: Path, budget: int) -> None:
        self._room = budget
        self._paths = (folder / str(number) for number in itertools.count())

    def hold(self, value: Any) -> Held:
        """Makes no copy of what stays in memory."""
        size = sum(tensor.nbytes for tensor in _tensors(value))
        if size <= self._room:
            return self._in_memory(Held(value), size)
        path = next(self._paths)
        try:
            # A view would be saved with all of its base.
            torch.save(tree_map_only(torch.Tensor, _compact, value), path)
        except (OSError, RuntimeError) as error:
            raise _no_room(path, error) from error
        held = Held(path=path)
        weakref.finalize(held, path.unlink, missing_ok=True)
        return held

    def table(self, rows: int, cols: int) -> torch.Tensor:
        """Returns zeros on the CPU. Past the budget they map a file, which the system may evict."""
        if 4 * rows * cols <= self._room:
            return self._in_memory(torch.zeros(rows, cols), 4 * rows * cols)
        path = next(self._paths)
        try:
            with path.open("wb") as file:  # A sparse file would end the process on a full disk.
                file.writelines(itertools.repeat(bytes(4 * cols), rows))
        except OSError as error:
            raise _no_room(path, error) from error
        mapped = torch.from_file(str(path), shared=True, size=rows * cols, dtype=torch.float32)
        path.unlink()
        return mapped.view(rows, cols)

    def _in_memory(self, holder: T, size: int) -> T:
        self._room -= size
        weakref.finalize(holder, self._free, size)
        return holder

    def _free(self, size: int) -> None:
        self._room += size


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def _no_room(path: Path, error: Exception) -> TransientError:
    message = f"activations could not be written to {path.parent} ({error}); make room in TMPDIR"
    return TransientError(ErrorCode.STORAGE_UNAVAILABLE, message)


@contextmanager
def open_scratch(device: torch.device) -> Iterator[Scratch]:
    on_gpu = device.type == "cuda"
    budget = (
        torch.cuda.mem_get_info(device)[0] // 4 if on_gpu else min(MEMORY_BYTES, spare_bytes() // 4)
    )
    with tempfile.TemporaryDirectory(prefix="weighbridge-") as folder:
        yield Scratch(Path(folder), budget)
