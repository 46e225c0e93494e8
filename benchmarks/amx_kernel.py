"""AMX packing on one thread, against a plain copy and against torch's permute-and-copy.

Run from the checkout: python -m benchmarks.amx_kernel
"""

import numpy as np
import torch

from benchmarks.timing import best_seconds, processor_name, set_up_one_thread
from weighbridge.torch.arrays import to_numpy, to_torch
from weighbridge_kernels import amx, cpu
from weighbridge_kernels.dtypes import BF16, E4M3, I8

EAGER = "torch, bf16"
COPY = "plain copy, bf16"


def pack_eagerly(weight: torch.Tensor) -> torch.Tensor:
    rows, cols = weight.shape
    pairs = weight.view(rows // amx.BLOCK_ROWS, amx.BLOCK_ROWS, cols // 2, 2)
    return pairs.permute(0, 2, 1, 3).contiguous().view(rows, cols)


def measure(size: int, rounds: int) -> dict[str, float]:
    """Every rival allocates its own output, so page faults are counted for all."""
    bits = np.random.default_rng(0).integers(1 << 16, size=(size, size), dtype=np.uint16)
    weight, codes = bits.view(BF16), bits.astype(np.uint8)
    tensor, packed = to_torch(weight), amx.pack(weight)
    if to_numpy(pack_eagerly(tensor)).tobytes() != packed.tobytes():
        raise SystemExit("the rivals do not make the same bytes")
    rivals = {
        EAGER: lambda: pack_eagerly(tensor),
        COPY: bits.copy,
        "pack, bf16": lambda: amx.pack(weight),
        "unpack, bf16": lambda: amx.unpack(packed),
        "pack, FP8": lambda: amx.pack(codes.view(E4M3)),
        "pack, int8": lambda: amx.pack(codes.view(I8)),
        "pack, MXFP4": lambda: amx.pack(codes[: size // 2]),
    }
    return best_seconds(rivals, rounds)


def main() -> None:
    options = set_up_one_thread(__doc__, rounds=7)
    seconds = measure(options.size, options.rounds)
    print(f"{processor_name()}, {cpu.instruction_set()}, one thread, torch {torch.__version__}")
    print(f"{options.size} x {options.size} elements, best of {options.rounds}\n")
    print(f"{'':20}{'ms':>8}{'vs torch':>10}{'vs copy':>10}")
    for name, taken in seconds.items():
        versus_torch = f"{seconds[EAGER] / taken:.1f}x" if name == "pack, bf16" else ""
        print(f"{name:20}{taken * 1e3:8.1f}{versus_torch:>10}{seconds[COPY] / taken:9.2f}x")


if __name__ == "__main__":
    main()
