"""A job with no arithmetic: reads the input, writes, hashes and flushes an output, and reads both.

It imports only the standard library, keeps its buffers in the cache, gives each core a file of its
own, and lets the disk work meanwhile. Usage: floor.py SOURCE OUTPUT_FOLDER OUTPUT_BYTES THREADS
"""

import ctypes
import hashlib
import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_STEP = 256 << 10
_WRITEBACK_BYTES = 8 << 20
_SYNC_FILE_RANGE_WRITE = 2
_sync_file_range = ctypes.CDLL(None).sync_file_range
_sync_file_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)

Span = tuple[int, int]
"""A file's descriptor, and an offset in it."""


def _spans(descriptor: int) -> list[Span]:
    return [(descriptor, start) for start in range(0, os.fstat(descriptor).st_size, _STEP)]


def _one_share(spans: list[Span], path: Path, size: int) -> None:
    # Aligned to a page: AMD's Zen 3 copies three times slower to 16 bytes past one.
    buffer, digest = memoryview(mmap.mmap(-1, _STEP)), hashlib.sha256()
    output = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
    written = handed_over = 0
    for done, (descriptor, start) in enumerate(spans, 1):
        os.preadv(descriptor, [buffer], start)
        while written < size * done // len(spans):
            piece = buffer[: size - written]
            digest.update(piece)
            written += os.write(output, piece)
        if written - handed_over >= _WRITEBACK_BYTES:
            _sync_file_range(output, handed_over, written - handed_over, _SYNC_FILE_RANGE_WRITE)
            handed_over = written
    with ThreadPoolExecutor(1) as disk:
        flushed = disk.submit(os.fsync, output)
        for descriptor, start in spans + _spans(output):
            os.preadv(descriptor, [buffer], start)
        flushed.result()


def main() -> None:
    source, output = map(Path, sys.argv[1:3])
    size, threads = map(int, sys.argv[3:])
    files = sorted(source.iterdir()) if source.is_dir() else [source]
    spans = [span for file in files for span in _spans(os.open(file, os.O_RDONLY))]
    output.mkdir()
    step = -(-len(spans) // threads)
    with ThreadPoolExecutor(threads) as pool:
        shares = [
            pool.submit(_one_share, spans[n * step :][:step], output / str(n), size // threads)
            for n in range(threads)
        ]
    for share in shares:
        share.result()


if __name__ == "__main__":
    main()
