"""AMX packing of bfloat16, 8192 x 8192, on one thread. Every rival allocates its own output."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.outputs import amx_packed
from benchmarks.table import Row
from benchmarks.timing import time_in_turns
from weighbridge.torch.arrays import to_numpy, to_torch
from weighbridge_kernels import amx
from weighbridge_kernels.dtypes import BF16


def measure(rounds: int) -> Iterator[Row]:
    torch.set_num_threads(1)
    bits = np.random.default_rng(0).integers(1 << 16, size=(8192, 8192), dtype=np.uint16)
    weight = bits.view(BF16)
    tensor = to_torch(weight)
    if to_numpy(amx_packed(tensor)).tobytes() != amx.pack(weight).tobytes():
        raise AssertionError("the rivals do not make the same bytes")
    rivals = {
        "ours": lambda: amx.pack(weight),
        "A copy": bits.copy,
        "torch's permute and copy": lambda: amx_packed(tensor),
    }
    ours, copy, permute = time_in_turns(rivals, rounds).values()
    yield Row("Packing", ours, copy, min_speed=0.6)
    yield Row("Packing", ours, permute, min_speed=8)
