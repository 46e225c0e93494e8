"""Checks that a stored file holds the bytes that were sent to it."""

from collections.abc import Sequence

from weighbridge.engine import Segment, WeightFile, segment_hasher
from weighbridge.parallel import Pool
from weighbridge.report import Finding
from weighbridge.storage.files import File

_LOCAL_READ_BYTES = 1 << 20
_REMOTE_READ_BYTES = 8 << 20


def verify_file(planned: WeightFile, digests: Sequence[str], stored: File | None) -> list[Finding]:
    if stored is None:
        return [_damage(None, f"{planned.name} is missing from the destination")]
    if stored.size != planned.size:
        return [_damage(None, f"{planned.name} has {stored.size} bytes, not {planned.size}")]
    step = _REMOTE_READ_BYTES if stored.remote else _LOCAL_READ_BYTES
    findings = []
    with Pool(stored.remote) as pool:
        starts = range(0, stored.size, step)
        chunks = pool.map(lambda start: stored.read(start, min(start + step, stored.size)), starts)
        rest = memoryview(b"")
        for segment, digest in zip(planned.segments, digests, strict=True):
            hasher, needed = segment_hasher(), segment.size
            while needed:
                rest = rest or memoryview(next(chunks))
                piece, rest = rest[:needed], rest[needed:]
                hasher.update(piece)
                needed -= len(piece)
            if hasher.hexdigest() != digest:
                findings.append(_segment_damage(planned, segment))
    return findings


def _segment_damage(file: WeightFile, segment: Segment) -> Finding:
    what = segment.tensor or "the header"
    return _damage(segment.tensor, f"{what} in {file.name} differs from what was written")


def _damage(tensor: str | None, problem: str) -> Finding:
    return Finding(severity="fail", code="damaged_in_storage", tensor=tensor, message=problem)
