"""The check fetches the output once, misses no byte of it, and nothing is published unflushed."""

import os
import random

import pytest

from tests.stages.stepping import SteppedJob
from weighbridge.quality import integrity
from weighbridge.storage.files import MemoryFile
from weighbridge.storage.local import LocalFile
from weighbridge.writing.engine import FileMap, segment_hasher


@pytest.mark.parametrize("seed", range(200))
def test_damage_is_found_whatever_weighing_happened_to_read(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(integrity, "MAX_EARLY_BYTES", chance.choice([0, 30, 1000]))
    monkeypatch.setattr(integrity, "LOCAL_READ_BYTES", chance.choice([7, 1000]))
    contents = [chance.randbytes(chance.choice([0, 1, 20, 50])) for _ in range(6)] + [b"end"]
    planned = FileMap("f", [*map(str, range(len(contents)))], [*map(len, contents)])
    digests = []
    for content in contents:
        (hasher := segment_hasher()).update(content)
        digests.append(hasher.hexdigest())
    stored = bytearray(b"".join(contents))
    owners = [str(n) for n, content in enumerate(contents) for _ in content]
    damaged = chance.sample(range(len(stored)), chance.randrange(3))
    for offset in damaged:
        stored[offset] ^= 1

    verifier = integrity.FileVerifier(planned, MemoryFile("f", bytes(stored)), digests)
    for _ in range(chance.randrange(60)):
        start = chance.randrange(0, len(stored), chance.choice([1, 10]))
        verifier.see(start, bytes(stored[start : start + chance.choice([0, 10, 10, 45])]))
    found = [finding.tensor for finding in verifier.finish()]
    assert found == sorted({owners[offset] for offset in damaged})


@pytest.mark.parametrize(
    "target",
    [
        {"format": "fp8"},
        {"format": "nvfp4"},
        {"format": "amx"},
        {"format": "torch", "dtype": "float32"},
    ],
    ids=lambda target: target["format"],
)
def test_weighing_and_hashing_share_their_reads(llama, tmp_path, monkeypatch, target):
    output, fetched, read = tmp_path / "out", [], LocalFile.read
    job = SteppedJob(tmp_path, llama, output, target | {"max_shard_size": 100_000})
    job.run_until("check")

    def counting(file, start, stop):
        # Headers are read ahead, by the first unit.
        if start and file.uri.startswith(str(output)):
            fetched.append(stop - start)
        return read(file, start, stop)

    monkeypatch.setattr(LocalFile, "read", counting)
    job.run_until("publish")
    sizes = [path.stat().st_size for path in output.glob("*.safetensors")]
    assert len(sizes) > 1
    assert 0.8 * sum(sizes) < sum(fetched) < 1.2 * sum(sizes)


@pytest.mark.parametrize(("level", "stage"), [("none", "store"), ("weights", "publish")])
def test_the_last_unit_to_see_a_file_flushes_it(llama, tmp_path, monkeypatch, level, stage):
    flushed, fsync = set(), os.fsync

    def noting(descriptor):
        status = os.fstat(descriptor)
        flushed.add((status.st_ino, status.st_size))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    target, output = {"format": "fp8", "max_shard_size": 100_000}, tmp_path / "out"
    job = SteppedJob(tmp_path, llama, output, target, validation={"level": level})
    job.run_until(stage)
    early = set(flushed)
    assert job.finish().status == "succeeded"
    for path in [output, *output.iterdir()]:
        status = path.stat()
        by_then = early if path.suffix == ".safetensors" else flushed
        assert (status.st_ino, status.st_size) in by_then, path.name
