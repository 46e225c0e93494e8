"""bfloat16 to FP8, 8192 x 8192, on one thread. Every rival allocates its own output."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.table import Row
from benchmarks.timing import time_in_turns
from weighbridge.torch.arrays import to_numpy, to_torch
from weighbridge_kernels import floats, fp8
from weighbridge_kernels.blocks import Block
from weighbridge_kernels.dtypes import BF16, F32, Array

_SIZE = 8192
_LIMIT = fp8.E4M3_MAX
# The block that shares a scale, and the share of a copy's speed to reach.
_GRANULARITIES = {
    "Per tensor": ((_SIZE, _SIZE), 0.5),
    "Per channel": ((1, _SIZE), 0.7),
    "In blocks": ((128, 128), 0.7),
}


def _in_torch(weight: torch.Tensor, block: Block) -> torch.Tensor:
    blocks = weight.view(_SIZE // block[0], block[0], _SIZE // block[1], block[1])
    scales = blocks.abs().amax(dim=(1, 3), keepdim=True).float() / _LIMIT
    return (blocks.float() / scales).clamp(-_LIMIT, _LIMIT).to(torch.float8_e4m3fn).view_as(weight)


def _neural_compressor_recipe(weight: torch.Tensor) -> torch.Tensor:
    """The arithmetic of its DeepSeek example, all in bfloat16."""
    scale = weight.abs().max() / (_LIMIT * 0.5)
    return (weight / scale).clamp(-_LIMIT, _LIMIT).to(torch.float8_e4m3fn)


def _natively(weight: Array, block: Block) -> Array:
    if block[0] == 1:
        return fp8.quantize_rows(weight, _LIMIT)[0]
    return fp8.quantize_blocks(weight, block, _LIMIT)[0]


def measure(rounds: int) -> Iterator[Row]:
    torch.set_num_threads(1)
    weight = floats.cast(np.random.default_rng(0).standard_normal((_SIZE, _SIZE), F32) * 0.02, BF16)
    tensor = to_torch(weight)
    for work, (block, share) in _GRANULARITIES.items():
        if to_numpy(_in_torch(tensor, block)).tobytes() != _natively(weight, block).tobytes():
            raise AssertionError(f"{work}: our codes are not torch's")
        rivals = {
            "ours": partial(_natively, weight, block),
            "A copy": weight.view(np.uint16).copy,
            "`torch.compile`": partial(torch.compile(_in_torch, dynamic=False), tensor, block),
        }
        if block[0] == _SIZE:
            rivals["Eager torch"] = partial(_neural_compressor_recipe, tensor)
        ours, *others = time_in_turns(rivals, rounds).values()
        for other, speed in zip(others, (share, 8, 12), strict=False):
            yield Row(work, ours, other, min_speed=speed)
