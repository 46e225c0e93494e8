"""Lets another device stand in for the CPU's kernels. Importing this loads nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

Backend = Callable[..., Any]
"""A back end gets the CPU's function and then its arguments, and gives the same result."""

_backend: ContextVar[Backend | None] = ContextVar("backend", default=None)


def replaceable(kernel: Callable[P, R]) -> Callable[P, R]:
    """Marks a kernel that has a twin in `weighbridge_kernels.gpu`."""

    @wraps(kernel)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        if backend := _backend.get():
            result: R = backend(call, *arguments, **options)
            return result
        return kernel(*arguments, **options)

    return call


@contextmanager
def using(backend: Backend) -> Iterator[None]:
    """Switches the caller's context only. Other threads follow if they are given a copy of it."""
    token = _backend.set(backend)
    try:
        yield
    finally:
        _backend.reset(token)
