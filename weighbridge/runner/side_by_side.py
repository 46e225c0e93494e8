"""Runs two models at once on the CPU, each on its share of the threads.

Few threads on one model wait less for each other, and one model's Python hides behind the other's
products.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")


class _Stopped(BaseException):
    """The caller was interrupted, so nobody waits for the task."""


def side_by_side(tasks: Sequence[Callable[[Callable[[], None]], T]]) -> list[T]:
    """Returns the tasks' results, or raises the error of the first that has one.

    A task often calls the function that it is given, to take over the threads of one that is done.
    """
    threads, ended, stopped = torch.get_num_threads(), list[None](), threading.Event()

    def take_share() -> None:
        if stopped.is_set():
            raise _Stopped
        share = max(1, threads // (len(tasks) - len(ended)))
        if torch.get_num_threads() != share:
            torch.set_num_threads(share)  # This holds for the calling thread alone.

    def run(task: Callable[[Callable[[], None]], T]) -> T:
        try:
            with torch.no_grad():
                take_share()
                return task(take_share)
        finally:
            ended.append(None)

    # The caller runs the last task, as OpenMP slows down beside an idle team of threads.
    with ThreadPoolExecutor(len(tasks)) as pool:
        try:
            futures = [pool.submit(run, task) for task in tasks[:-1]]
            futures.append(Future())
            try:
                futures[-1].set_result(run(tasks[-1]))
            except Exception as error:
                futures[-1].set_exception(error)
            return [future.result() for future in futures]
        finally:
            stopped.set()
            torch.set_num_threads(threads)
