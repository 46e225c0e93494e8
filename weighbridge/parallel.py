"""Runs work on threads, a bounded distance ahead of whoever takes the results."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from types import TracebackType
from typing import Self, TypeVar

from weighbridge_kernels.cpu import thread_count

T = TypeVar("T")
R = TypeVar("R")

# Threads that wait for a server outnumber the cores, but each holds a large band.
_REMOTE_THREADS = 8
_MAX_LOCAL_THREADS = 32


class Pool:
    def __init__(self, remote: bool) -> None:
        threads = _REMOTE_THREADS if remote else min(thread_count(), _MAX_LOCAL_THREADS)
        self.window = threads + 2 if remote else 2 * threads + 2
        self._executor = ThreadPoolExecutor(threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._executor.shutdown(cancel_futures=True)

    def submit(self, work: Callable[[], R]) -> Future[R]:
        return self._executor.submit(work)

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Results in the order of their items."""
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(self._executor.submit(work, item))
            if len(pending) >= self.window:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
