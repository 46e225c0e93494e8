"""Streams a stored file, and holds next to none of it for a client that has stopped reading."""

import asyncio
import re
import threading
from collections.abc import AsyncIterator
from contextlib import ExitStack

import anyio

from weighbridge.storage.files import File

_PIECE_BYTES = 1 << 17
_SMALL_READ_BYTES = 2 * _PIECE_BYTES
_LARGE_READ_BYTES = 4 << 20
HOLD_SECONDS = 2
"""Bytes that a client has not taken in this time are dropped, and read again when it asks."""

_large_reads = threading.BoundedSemaphore(16)
# Reads that wait for a slow store must leave threads for the other routes.
_readers = anyio.CapacityLimiter(24)


def asked_range(header: str, size: int) -> tuple[int, int] | None:
    """Returns a `Range` as a start and a stop. Any but one valid range means the whole file."""
    found = re.fullmatch(r"(?i)bytes=([0-9]{0,30})-([0-9]{0,30})", header.strip())
    first, last = found.groups() if found else ("", "")
    if not first:
        return (max(size - int(last), 0), size) if last else None
    if last and int(last) < int(first):
        return None
    return int(first), min(int(last) + 1, size) if last else size


async def stream_file(file: File, start: int, end: int) -> AsyncIterator[bytes]:
    """Yields the bytes in pieces. Remote ones are read in large ones while the client keeps up."""
    sent, keeps_up = start, False
    while sent < end:
        with ExitStack() as holding:
            size = _SMALL_READ_BYTES
            if file.remote and keeps_up and _large_reads.acquire(blocking=False):
                holding.callback(_large_reads.release)
                size = _LARGE_READ_BYTES
            stop = min(sent + size, end)
            held = bytearray(
                await anyio.to_thread.run_sync(file.read, sent, stop, limiter=_readers)
            )
            holding.callback(held.clear)
            timer = asyncio.get_running_loop().call_later(HOLD_SECONDS, holding.close)
            holding.callback(timer.cancel)
            while piece := bytes(held[:_PIECE_BYTES]):
                del held[:_PIECE_BYTES]
                sent += len(piece)
                yield piece
            keeps_up = sent == stop
