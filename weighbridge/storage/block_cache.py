"""Merges small reads of remote files: a request costs about as much as several megabytes do."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future

BLOCK_BYTES = 8 << 20
_MAX_BLOCKS = 12

_lock = threading.Lock()
_blocks: OrderedDict[Hashable, Future[bytes]] = OrderedDict()


def cached_block(key: Hashable, fetch: Callable[[], bytes]) -> bytes:
    """Threads that want a block at once share one request."""
    with _lock:
        is_new = key not in _blocks
        block = _blocks.setdefault(key, Future())
        _blocks.move_to_end(key)
        if len(_blocks) > _MAX_BLOCKS:
            _blocks.popitem(last=False)
    if is_new:
        try:
            block.set_result(fetch())
        except BaseException as error:
            with _lock:
                _blocks.pop(key, None)
            block.set_exception(error)
    return block.result()
