import json
import random

import numpy as np
import safetensors
from safetensors.numpy import save

from weighbridge.contract.errors import CheckpointError
from weighbridge.formats.containers.safetensors.header import read_header
from weighbridge.storage.files import MemoryFile


def random_file(dice):
    tensors = {}
    for number in range(dice.randrange(1, 5)):
        shape = [dice.randrange(4) for _ in range(dice.randrange(4))]
        dtype = dice.choice(["f2", "f4", "i8", "u1"])
        tensors[f"é{number}"] = np.arange(np.prod(shape)).astype(dtype).reshape(shape)
    return save(tensors)


def our_reading(content):
    try:
        tensors, _ = read_header(MemoryFile("a.safetensors", content))
    except CheckpointError:
        return None
    return {tensor.name: (list(tensor.shape), tensor.read().tobytes()) for tensor in tensors}


def their_reading(content):
    try:
        tensors = safetensors.deserialize(content)
    except safetensors.SafetensorError:
        return None
    return {name: (tensor["shape"], bytes(tensor["data"])) for name, tensor in tensors}


def test_we_accept_what_the_safetensors_package_accepts_and_read_the_same():
    dice, refused = random.Random(0), 0
    oddities = [-1, 0, 1, 2, 8, 2**64, 1.0, True, None, "F32", "U8", [], [1], [0, 0], [4, 0], {}]
    for _ in range(1500):
        content = random_file(dice)
        assert our_reading(content) == their_reading(content) is not None
        length = int.from_bytes(content[:8], "little")
        header = json.loads(content[8 : 8 + length])
        entry = dice.choice(list(header.values()))
        field = dice.choice(list(entry))
        if entry[field] and isinstance(entry[field], list) and dice.random() < 0.7:
            entry[field][dice.randrange(len(entry[field]))] = dice.choice(oddities)
        else:
            entry[field] = dice.choice(oddities)
        text = json.dumps(header).encode()
        changed = len(text).to_bytes(8, "little") + text + content[8 + length :]
        assert our_reading(changed) == their_reading(changed), header
        refused += our_reading(changed) is None
    assert 700 < refused < 1500
