"""Checks that a stored file holds the bytes that were sent to it."""

import hashlib
from collections.abc import Iterator, Sequence

from weighbridge.engine import Segment, WeightFile, segment_hasher
from weighbridge.formats.documents import read_json_object
from weighbridge.formats.side_files import is_part_of_model
from weighbridge.parallel import Pool
from weighbridge.report import Finding
from weighbridge.stages.protocol import MANIFEST_NAME
from weighbridge.storage.files import File
from weighbridge.storage.snapshot import Snapshot

_LOCAL_READ_BYTES = 1 << 20
_REMOTE_READ_BYTES = 8 << 20


def verify_file(planned: WeightFile, digests: Sequence[str], stored: File | None) -> list[Finding]:
    if stored is None:
        return [_damage(None, f"{planned.name} is missing from the destination")]
    if stored.size != planned.size:
        return [_damage(None, f"{planned.name} has {stored.size} bytes, not {planned.size}")]
    findings = []
    with Pool(stored.remote) as pool:
        chunks, rest = _chunks(stored, pool), memoryview(b"")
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


def verify_manifest(snapshot: Snapshot, share: int, shares: int) -> list[Finding]:
    """Hashes a share of the files of a checkpoint that Weighbridge published."""
    manifest = snapshot.files.get(MANIFEST_NAME)
    entries = read_json_object(manifest).get("files") if manifest else None
    findings = []
    for entry in entries[share::shares] if isinstance(entries, list) else ():
        match entry:
            case {"name": str(name), "sha256": sha256}:
                file = snapshot.files.get(name)
                if file is None or _sha256(file) != sha256:
                    fate = "has changed" if file else "has gone"
                    findings.append(
                        Finding(
                            severity="fail" if is_part_of_model(name) else "info",
                            code="manifest_mismatch",
                            message=f"{name} {fate} since {MANIFEST_NAME} was written",
                        )
                    )
    return findings


def _sha256(file: File) -> str:
    digest = hashlib.sha256()
    with Pool(file.remote) as pool:
        for chunk in _chunks(file, pool):
            digest.update(chunk)
    return digest.hexdigest()


def _chunks(file: File, pool: Pool) -> Iterator[bytes]:
    step = _REMOTE_READ_BYTES if file.remote else _LOCAL_READ_BYTES
    starts = range(0, file.size, step)
    return pool.map(lambda start: file.read(start, min(start + step, file.size)), starts)


def _segment_damage(file: WeightFile, segment: Segment) -> Finding:
    what = segment.tensor or "the header"
    return _damage(segment.tensor, f"{what} in {file.name} differs from what was written")


def _damage(tensor: str | None, problem: str) -> Finding:
    return Finding(severity="fail", code="damaged_in_storage", tensor=tensor, message=problem)
