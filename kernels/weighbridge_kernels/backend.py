"""Lets another device stand in for the CPU's kernels. Importing this loads nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

Backend = Callable[..., Any]
"""Gets the CPU's function and then its arguments, and gives the same result."""

_in_use: list[Backend] = []


def replaceable(kernel: Callable[P, R]) -> Callable[P, R]:
    """Marks a kernel that `weighbridge_kernels.gpu` has too, under the same module and name."""

    @wraps(kernel)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        for backend in _in_use:
            result: R = backend(kernel, *arguments, **options)
            return result
        return kernel(*arguments, **options)

    return call


@contextmanager
def using(backend: Backend) -> Iterator[None]:
    """Switches every thread of this process, as `cpu.use_instruction_set` does."""
    _in_use.append(backend)
    try:
        yield
    finally:
        _in_use.remove(backend)
