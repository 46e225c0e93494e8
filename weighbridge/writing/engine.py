"""Streams one weight file: bands are made in parallel, then hashed and written front to back."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
import xxhash

from weighbridge.storage.files import Upload
from weighbridge.storage.parallel import Lane, Pool
from weighbridge.storage.storable import storable
from weighbridge_kernels.cpu import thread_count
from weighbridge_kernels.dtypes import Array

T = TypeVar("T")

Piece = bytes | Array

RoundedWeights = Mapping[str, Callable[[], bytes]]
"""Each weight that calibrated rounding has chosen has its parts' bytes fetched, end to end."""

NONE_ROUNDED: RoundedWeights = {}

_WRITES_IN_FLIGHT = 4
_HASHES_IN_FLIGHT = 8


class Stream:
    """A target writes one file's segments to a stream."""

    def __init__(
        self, pool: Pool, peaks: Mapping[str, float], rounded: RoundedWeights = NONE_ROUNDED
    ) -> None:
        self.pool, self.rounded = pool, rounded
        self.peaks = peaks
        """Calibration saw these largest activations."""
        self.notes: dict[str, Any] = {}
        """The target's small files are made from this JSON, merged from all weight files."""
        self._pending: deque[tuple[Callable[[], Piece], Callable[[Piece], None]]] = deque()
        self._sink: Callable[[Piece], None] = lambda piece: None
        self._memories: dict[type, Any] = {}

    def write(self, segment: "Segment", sink: Callable[[Piece], None]) -> None:
        """Has the segment append its pieces, which go to `sink` once they are made."""
        self._sink = sink
        segment.write(self)

    def submit(self, work: Callable[[], Piece]) -> None:
        """Appends a piece that is made on another thread."""
        self.then(self.pool.submit(work))

    def then(self, work: Callable[[], Piece]) -> None:
        """Appends a piece that is made only after all those before it have been."""
        self._pending.append((work, self._sink))
        self.drain(self.pool.window)

    def memory(self, kind: type[T]) -> T:
        """Returns this file's one `kind`, in which a segment leaves things to later ones."""
        if kind not in self._memories:
            self._memories[kind] = kind()
        return cast(T, self._memories[kind])

    def drain(self, keep: int = 0) -> None:
        while len(self._pending) > keep:
            work, sink = self._pending.popleft()
            sink(work())


@dataclass(frozen=True)
class Segment:
    """A segment is a run of a file's bytes: a header, or one stored tensor."""

    tensor: str | None
    size: int
    write: Callable[[Stream], None]
    observe: Callable[[Stream, memoryview], None] | None = None
    """Sees the segment's bytes in order, for a container that keeps a checksum of its own."""

    @classmethod
    def of(cls, content: bytes) -> "Segment":
        return cls(None, len(content), lambda stream: stream.then(lambda: content))


@storable
@dataclass(frozen=True)
class FileMap:
    """A map says which tensor each segment of a file holds, if any, and how large it is."""

    name: str
    tensors: Sequence[str | None]
    sizes: Sequence[int]

    @property
    def size(self) -> int:
        return sum(self.sizes)


Segments = Callable[[], Iterable[Segment]]
"""Makes a file's segments. It must be storable, as another process writes them."""


class WeightFile:
    def __init__(self, name: str, segments: Segments) -> None:
        self.name, self.segments = name, segments
        tensors, sizes = [], []
        for segment in segments():
            tensors.append(segment.tensor)
            sizes.append(segment.size)
        self.map = FileMap(name, tensors, sizes)
        self.size = self.map.size


@dataclass(frozen=True)
class Written:
    sha256: str
    digests: list[str]
    """Each segment has one, so that damage to the stored file can be traced to a tensor."""

    notes: dict[str, Any]


def segment_hasher() -> xxhash.xxh3_64:
    return xxhash.xxh3_64()


class _SegmentSink:
    def __init__(
        self, segment: Segment, stream: Stream, forward: Callable[[memoryview], None]
    ) -> None:
        self.segment, self._stream, self._forward = segment, stream, forward
        self.hasher = segment_hasher()
        self.size = 0

    def __call__(self, piece: Piece) -> None:
        if isinstance(piece, bytes):
            data = memoryview(piece)
        else:
            data = np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data
        self.hasher.update(data)
        self.size += len(data)
        if self.size > self.segment.size:
            raise self.wrong_size()
        if self.segment.observe:
            self.segment.observe(self._stream, data)
        self._forward(data)

    def wrong_size(self) -> RuntimeError:
        segment = self.segment
        return RuntimeError(f"{segment.tensor}: wrote {self.size} bytes of {segment.size}")


def write_file(
    segments: Iterable[Segment],
    upload: Upload,
    remote: bool,
    on_written: Callable[[int], None],
    peaks: Mapping[str, float],
    rounded: RoundedWeights = NONE_ROUNDED,
) -> Written:
    sha256, digests = hashlib.sha256(), []
    sinks: deque[_SegmentSink] = deque()

    def close_full_sinks() -> None:
        while sinks and sinks[0].size == sinks[0].segment.size:
            digests.append(sinks.popleft().hasher.hexdigest())

    def forward(data: memoryview) -> None:
        hashes.put(data)
        writes.put(data)
        on_written(len(data))

    with Pool(remote) as pool, ThreadPoolExecutor(1) as hasher:
        # SHA-256 cannot be shared between cores, so it gets a thread that does nothing else.
        depth = _HASHES_IN_FLIGHT if thread_count() > 1 else 0
        hashes = Lane(lambda work: hasher.submit(work).result, sha256.update, depth)
        writes = Lane(pool.submit, upload.write, depth=0 if remote else _WRITES_IN_FLIGHT)
        stream = Stream(pool, peaks, rounded)
        for segment in segments:
            sinks.append(_SegmentSink(segment, stream, forward))
            stream.write(segment, sinks[-1])
            close_full_sinks()
        stream.drain()
        writes.drain()
        hashes.drain()
    close_full_sinks()
    if sinks:
        raise sinks[0].wrong_size()
    return Written(sha256.hexdigest(), digests, stream.notes)
