"""Checks that a stored file holds the bytes that were sent to it."""

import hashlib
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

import xxhash

from weighbridge.checkpoint.json_files import read_json_object
from weighbridge.checkpoint.side_files import is_part_of_model
from weighbridge.contract.file_names import MANIFEST_NAME
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, Severity, finding
from weighbridge.contract.versions import require_known_version
from weighbridge.storage.files import File
from weighbridge.storage.parallel import Pool
from weighbridge.storage.snapshot import Snapshot
from weighbridge.writing.engine import FileMap, segment_hasher

LOCAL_READ_BYTES = 1 << 20
_REMOTE_READ_BYTES = 8 << 20
MAX_EARLY_BYTES = 64 << 20

Span = tuple[int, int]


class FileVerifier:
    """A verifier hashes the reads that the comparison makes anyway, so a file is fetched once."""

    def __init__(self, planned: FileMap, stored: File | None, digests: Sequence[str]) -> None:
        self._planned, self._stored, self._digests = planned, stored, digests
        self._edges = list(accumulate(planned.sizes, initial=0))
        self._hashed_to = self._edges[:-1]
        self._hashers = defaultdict[int, xxhash.xxh3_64](segment_hasher)
        """Only the segments that are partly hashed have a hasher, as each takes 600 bytes."""

        self._damaged: list[int] = []
        self._early: dict[int, memoryview] = {}
        """These reads, by their offsets, overtook the one before them."""

        self._early_bytes = 0
        self._lock = threading.Lock()

    def see(self, offset: int, data: bytes) -> None:
        rest = memoryview(data)
        with self._lock:
            while rest and offset < self._edges[-1]:
                index = bisect_right(self._edges, offset) - 1
                size = self._edges[index + 1] - offset
                self._take(index, offset, rest[:size])
                offset, rest = offset + size, rest[size:]

    def finish(self) -> list[Finding]:
        """Reads whatever has not been seen, and returns the damage."""
        planned, stored = self._planned, self._stored
        if stored is None:
            return [_damage(None, f"{planned.name} is missing from the destination")]
        if stored.size != planned.size:
            return [_damage(None, f"{planned.name} has {stored.size} bytes, not {planned.size}")]
        for offset, chunk in _read_spans(stored, self._gaps()):
            self.see(offset, chunk)
        where = f"in {planned.name} differs from what was written"
        tensors = [planned.tensors[index] for index in sorted(self._damaged)]
        return [_damage(tensor, f"{tensor or 'the header'} {where}") for tensor in tensors]

    def _take(self, index: int, offset: int, piece: memoryview) -> None:
        if offset > self._hashed_to[index]:
            self._keep(offset, piece)
            return
        piece = piece[self._hashed_to[index] - offset :]
        while piece:
            self._hashers[index].update(piece)
            self._hashed_to[index] += len(piece)
            if self._hashed_to[index] == self._edges[index + 1]:
                if self._hashers.pop(index).hexdigest() != self._digests[index]:
                    self._damaged.append(index)
                return
            piece = self._release(self._hashed_to[index])

    def _keep(self, offset: int, piece: memoryview) -> None:
        self._release(offset)
        self._early[offset] = piece
        self._early_bytes += len(piece)
        while self._early_bytes > MAX_EARLY_BYTES:
            self._release(next(iter(self._early)))

    def _release(self, offset: int) -> memoryview:
        piece = self._early.pop(offset, memoryview(b""))
        self._early_bytes -= len(piece)
        return piece

    def _gaps(self) -> list[Span]:
        gaps: list[Span] = []
        for start, stop in zip(self._hashed_to, self._edges[1:], strict=True):
            if gaps and gaps[-1][1] == start:
                gaps[-1] = gaps[-1][0], stop
            elif start < stop:
                gaps.append((start, stop))
        return gaps


class WatchedFile(File):
    """This file shows each read of a tensor's data to a verifier."""

    def __init__(self, file: File, verifier: FileVerifier) -> None:
        super().__init__(file.uri, file.entry)
        self.remote, self._file, self._verifier = file.remote, file, verifier

    def _read(self, start: int, stop: int) -> bytes:
        return self._file.read(start, stop)

    def read_data(self, start: int, stop: int) -> bytes:
        self._verifier.see(start, data := self._file.read_data(start, stop))
        return data


def verify_manifest(snapshot: Snapshot, share: int, shares: int) -> list[Finding]:
    """Hashes a share of the files of a checkpoint that Weighbridge published."""
    manifest = snapshot.files.get(MANIFEST_NAME)
    document = read_json_object(manifest) if manifest else {}
    if manifest and isinstance(version := document.get("schema_version"), int):
        require_known_version(manifest.uri, version)
    entries = document.get("files")
    findings = []
    for entry in entries[share::shares] if isinstance(entries, list) else ():
        match entry:
            case {"name": str(name), "sha256": sha256}:
                file = snapshot.files.get(name)
                if file is None or _sha256(file) != sha256:
                    change = "has changed" if file else "has gone"
                    message = f"{name} {change} since {MANIFEST_NAME} was written"
                    severity: Severity = "fail" if is_part_of_model(name) else "info"
                    findings.append(finding(severity, FindingCode.MANIFEST_MISMATCH, message))
    return findings


def _sha256(file: File) -> str:
    digest = hashlib.sha256()
    for _, chunk in _read_spans(file, [(0, file.size)]):
        digest.update(chunk)
    return digest.hexdigest()


def _read_spans(file: File, spans: Sequence[Span]) -> Iterator[tuple[int, bytes]]:
    """Yields chunks in order, each with its offset."""
    step = _REMOTE_READ_BYTES if file.remote else LOCAL_READ_BYTES
    chunks = (
        (at, min(at + step, stop)) for start, stop in spans for at in range(start, stop, step)
    )
    with Pool(file.remote) as pool:
        yield from pool.map(lambda chunk: (chunk[0], file.read(*chunk)), chunks)


def _damage(tensor: str | None, problem: str) -> Finding:
    return finding("fail", FindingCode.DAMAGED_IN_STORAGE, problem, tensor)
