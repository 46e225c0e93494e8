"""The ggml decoders on one thread, against the `gguf` package and against ggml's C functions.

Run from the checkout: python -m benchmarks.gguf_kernel
"""

import argparse
import ctypes
from pathlib import Path

import gguf
import numpy as np

from benchmarks.llama_cpp import llama_cpp
from benchmarks.timing import best_seconds, processor_name
from weighbridge_kernels import cpu, ggml
from weighbridge_kernels.dtypes import BF16, F32, Array

COLUMNS = 4096
TYPES = [kind for kind in gguf.quants._type_traits if kind.name != "BF16"]


def sample_blocks(library: ctypes.CDLL, kind: gguf.GGMLQuantizationType, rows: int) -> Array:
    """ggml quantizes a few rows of Gaussian weights, whose blocks are then dealt out at random."""
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(0)
    weights, importance = random.standard_normal((16, COLUMNS), F32) * 0.02, np.ones(COLUMNS, F32)
    blocks = np.empty((weights.size // elements, size), np.uint8)
    extent = map(ctypes.c_int64, (0, *weights.shape))
    library.ggml_quantize_chunk(
        int(kind), weights.ctypes, blocks.ctypes, *extent, importance.ctypes
    )
    return random.choice(blocks, rows * COLUMNS // elements).reshape(rows, -1)


def measure(
    library: ctypes.CDLL, kind: gguf.GGMLQuantizationType, rows: int, rounds: int
) -> dict[str, float]:
    """Every rival allocates its own output, and all must give the same bits."""
    blocks = sample_blocks(library, kind, rows)
    function = getattr(library, "dequantize_row_" + kind.name.lower().replace("_k", "_K"))

    def in_c() -> Array:
        values = np.empty((rows, COLUMNS), F32)
        function(blocks.ctypes, values.ctypes, ctypes.c_int64(values.size))
        return values

    rivals = {
        "gguf": lambda: gguf.dequantize(blocks, kind),
        "C": in_c,
        "float32": lambda: ggml.dequantize(blocks, kind.name, F32),
    }
    if len({run().tobytes() for run in rivals.values()}) > 1:
        raise AssertionError(f"the decoders of {kind.name} disagree")
    rivals["bfloat16"] = lambda: ggml.dequantize(blocks, kind.name, BF16)
    return best_seconds(rivals, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=128, help="128 make one band of a job")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--llama-cpp", type=Path, help="a folder with lib/libggml-base.so")
    parser.add_argument(
        "--instruction-set", choices=cpu.instruction_sets(), default=cpu.instruction_set()
    )
    options = parser.parse_args()
    cpu.use_instruction_set(options.instruction_set)
    library = ctypes.CDLL((options.llama_cpp or llama_cpp()) / "lib/libggml-base.so")

    print(f"{processor_name()}, {cpu.instruction_set()}, one thread")
    print(f"{options.rows} x {COLUMNS}, best of {options.rounds}, in 10^9 weights a second\n")
    print("| Type | gguf | ggml's C | To float32 | vs gguf | vs C | To bfloat16 |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for kind in TYPES:
        seconds = measure(library, kind, options.rows, options.rounds)
        speed = {name: options.rows * COLUMNS / taken / 1e9 for name, taken in seconds.items()}
        ours = speed["float32"]
        print(
            f"| {kind.name} | {speed['gguf']:.2f} | {speed['C']:.2f} | {ours:.1f} "
            f"| {ours / speed['gguf']:.0f}x | {ours / speed['C']:.1f}x | {speed['bfloat16']:.1f} |"
        )


if __name__ == "__main__":
    main()
