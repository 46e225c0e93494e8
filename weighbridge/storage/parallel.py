"""Runs work on threads, a bounded distance ahead of whoever takes the results."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, Self, TypeVar

from weighbridge_kernels.cpu import thread_count

T = TypeVar("T")
R = TypeVar("R")

# Threads that wait for a server outnumber the cores, but each holds a large band.
_REMOTE_THREADS = 8
_MAX_LOCAL_THREADS = 16


class _Task(Generic[R]):
    def __init__(self, work: Callable[[], R]) -> None:
        self.unfinished = threading.Lock()
        self.unfinished.acquire()
        self._work = work
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            self._result = self._work()
        except BaseException as error:
            self.error = error
        self.unfinished.release()

    def result(self) -> R:
        with self.unfinished:
            if self.error:
                raise self.error
            return self._result


_Queue = SimpleQueue[_Task[Any] | None]


def _serve(queue: _Queue) -> None:
    while task := queue.get():
        task.run()
        del task  # Its result may be large.
    queue.put(None)


class Pool:
    """In a pool for local files, whoever waits for a result is a thread too, and works meanwhile.

    With an executor, it would sleep and be woken for each band, which takes as long as a band does.
    """

    def __init__(self, remote: bool) -> None:
        threads = _REMOTE_THREADS if remote else min(thread_count(), _MAX_LOCAL_THREADS)
        self.window = threads + 2 if remote else 2 * threads + 8
        self._caller_works = not remote
        self._max_threads = threads if remote else threads - 1
        self._threads: list[threading.Thread] = []
        self._queue: _Queue = SimpleQueue()
        self._dismiss = weakref.finalize(self, self._queue.put, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Drops the work that has not begun, and waits for the rest."""
        with suppress(Empty):
            while True:
                self._queue.get_nowait()
        self._dismiss()
        for thread in self._threads:
            thread.join()

    def submit(self, work: Callable[[], R]) -> Callable[[], R]:
        """Returns the function that waits for its result."""
        # The work runs in its caller's context, which says on which device the kernels run.
        task = _Task(partial(copy_context().run, work))
        self._queue.put(task)
        if len(self._threads) < self._max_threads:
            thread = threading.Thread(target=_serve, args=[self._queue], daemon=True)
            thread.start()
            self._threads.append(thread)
        return partial(self._wait_for, task)

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Yields the results in the order of their items."""
        pending: deque[Callable[[], R]] = deque()
        for item in items:
            pending.append(self.submit(partial(work, item)))
            if len(pending) >= self.window:
                yield pending.popleft()()
        while pending:
            yield pending.popleft()()

    def _wait_for(self, task: _Task[R]) -> R:
        with suppress(Empty):
            while self._caller_works and task.unfinished.locked():
                if other := self._queue.get_nowait():
                    other.run()
                    # An interrupt is meant for this thread, whichever task it happened to hit.
                    if other.error and not isinstance(other.error, Exception):
                        raise other.error
        return task.result()


def map_in_threads(work: Callable[[T], R], items: Iterable[T], remote: bool = True) -> list[R]:
    with Pool(remote) as pool:
        return list(pool.map(work, items))


Submit = Callable[[Callable[[], None]], Callable[[], None]]
"""This starts work on another thread, and returns the function that waits for it."""


class Lane(Generic[T]):
    """Hands items to `consume` one at a time and in order, on the threads of `submit`."""

    def __init__(self, submit: Submit, consume: Callable[[T], None], depth: int) -> None:
        self._submit, self._consume, self._depth = submit, consume, depth
        self._items: deque[T] = deque()
        self._pending: deque[Callable[[], None]] = deque()
        self._turn = threading.Lock()

    def put(self, item: T) -> None:
        if not self._depth:
            self._consume(item)
            return
        self._items.append(item)
        self._pending.append(self._submit(self._consume_next))
        self.drain(self._depth)

    def drain(self, keep: int = 0) -> None:
        while len(self._pending) > keep:
            self._pending.popleft()()

    def _consume_next(self) -> None:
        with self._turn:
            self._consume(self._items.popleft())
