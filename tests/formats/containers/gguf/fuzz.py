"""Damages the headers of GGUF and safetensors files at random, and reads the results.

Anything but a checkpoint or a WeighbridgeError is a fault.
Run: python -m tests.formats.containers.gguf.fuzz SECONDS [MORE FILES]
"""

import itertools
import random
import re
import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.formats.containers.gguf.files import tiny_llama
from tests.models import write_llama
from weighbridge import WeighbridgeError
from weighbridge.formats.inspection import inspect_checkpoint
from weighbridge.formats.registry import read_checkpoint
from weighbridge.storage.files import MemoryFile
from weighbridge.storage.snapshot import Snapshot

_EXTREMES = [0, 1, 2, 3, 8, 9, 255, 2**15, 2**31 - 1, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
_NAMES = re.compile(rb"[a-z_][\w.]{5,}")


def samples(folder):
    contents = tiny_llama()
    vocabulary = {"tokens": ["<s>", "a", "b", "ab"], "token_type": [3, 1, 1, 1], "merges": ["a b"]}
    vocabulary |= {"model": "gpt2", "pre": "llama-bpe", "bos_token_id": 0}
    contents.metadata |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    files = [contents.save(folder / "model.gguf"), write_llama(folder) / "model.safetensors"]
    return {file.name: file.read_bytes() for file in files}


def damage(whole, generator):
    data = bytearray(whole)
    # What follows a name is a type, a count, a shape or a value.
    ends = [name.end() for name in _NAMES.finditer(whole, 0, 1 << 15)]
    for _ in range(generator.choice([1, 1, 1, 2, 5])):
        place = generator.choice([0, *ends]) + generator.choice(
            [0, 4, 4, 8, 12, generator.randrange(48)]
        )
        size = generator.choice([1, 4, 8])
        match generator.randrange(6):
            case 0 | 1:
                data[place : place + size] = generator.choice(_EXTREMES).to_bytes(8, "little")[
                    :size
                ]
            case 2:
                data[place : place + 1] = generator.choice(b'0123456789-.e[]{}",').to_bytes()
            case 3:
                data[place : place + size] = generator.randbytes(size)
            case 4:
                data[place : place + 1] = bytes(
                    b ^ 1 << generator.randrange(8) for b in data[place:][:1]
                )
            case 5:
                del data[place : generator.choice([place + size, len(data)])]
    return bytes(data)


def attempt(name, data):
    snapshot = Snapshot("memory", {name: MemoryFile(name, data)}, name)
    try:
        inspect_checkpoint(snapshot).model_dump_json()
        for tensor in read_checkpoint(snapshot).tensors.values():
            for band in itertools.islice(tensor.bands(), 2):
                tensor.read(*band)
    except WeighbridgeError as error:
        return error.code
    return "read"


def main(seconds, *paths):
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    with tempfile.TemporaryDirectory() as folder:
        files = [*samples(Path(folder)).items()]
    files += [(Path(path).name, Path(path).read_bytes()) for path in paths]
    outcomes, deadline, slowest = Counter(), time.monotonic() + float(seconds), 0
    while time.monotonic() < deadline:
        seed, started = random.randrange(2**32), time.process_time()
        name, whole = files[seed % len(files)]
        try:
            outcomes[attempt(name, damage(whole, random.Random(seed)))] += 1
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise
        slowest = max(slowest, time.process_time() - started)
    print(f"{outcomes.total()} files, the slowest in {slowest:.2f} s: {dict(outcomes)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
