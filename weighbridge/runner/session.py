"""Lends torch and transformers to one job at a time, and leaves them as they were found."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import transformers

from weighbridge_kernels.cpu import thread_count

# transformers patches its own classes and torch's defaults while it builds a model. Two builds
# at once would undo each other's patches in the wrong order, and leave some in place for good.
_lock = threading.RLock()


@contextmanager
def torch_session() -> Iterator[None]:
    logging = transformers.logging
    with _lock, ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        restore.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            restore.callback(logging.enable_progress_bar)
        for context in (
            torch.random.fork_rng(devices=[]),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            restore.enter_context(context)
        torch.set_num_threads(thread_count())
        torch.set_default_dtype(torch.float32)
        logging.set_verbosity(logging.CRITICAL)
        logging.disable_progress_bar()
        yield
