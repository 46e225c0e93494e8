"""Streams a stored file, and holds next to none of it for a client that has stopped reading."""

import asyncio
from collections.abc import AsyncIterator

import anyio

from weighbridge.storage.files import File

_PIECE_BYTES = 1 << 17
_LARGEST_READ_BYTES = 4 << 20
_HOLD_SECONDS = 2

# Reads that wait for a slow store must leave threads for the other routes.
_readers = anyio.CapacityLimiter(16)


async def stream_file(file: File) -> AsyncIterator[bytes]:
    """Yields the file in pieces. Reads grow while the client keeps up, as a request takes long."""
    largest = _LARGEST_READ_BYTES if file.remote else 2 * _PIECE_BYTES
    sent, size = 0, _PIECE_BYTES
    while sent < file.size:
        stop = min(sent + size, file.size)
        held = bytearray(await anyio.to_thread.run_sync(file.read, sent, stop, limiter=_readers))
        # What the client does not take in time is dropped, and read again when it is wanted.
        timer = asyncio.get_running_loop().call_later(_HOLD_SECONDS, held.clear)
        try:
            while piece := bytes(held[:_PIECE_BYTES]):
                del held[:_PIECE_BYTES]
                sent += len(piece)
                yield piece
        finally:
            timer.cancel()
        size = min(2 * size, largest) if sent == stop else max(size // 2, _PIECE_BYTES)
