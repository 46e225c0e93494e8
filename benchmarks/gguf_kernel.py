"""GGUF blocks to float32, 128 x 4096, on one thread. ggml is conda-forge's build.

Of the types that the `gguf` package decodes, the one with our least gain stands for all.
"""

import ctypes
from collections.abc import Iterator

import gguf
import numpy as np

from benchmarks.llama_cpp import llama_cpp
from benchmarks.table import Row, Timing
from benchmarks.timing import time_in_turns
from weighbridge_kernels import ggml
from weighbridge_kernels.dtypes import F32, Array

_ROWS, _COLUMNS = 128, 4096
_TYPES = [kind for kind in gguf.quants._type_traits if kind.name != "BF16"]


def _sample_blocks(library: ctypes.CDLL, kind: gguf.GGMLQuantizationType) -> Array:
    """ggml quantizes a few rows of Gaussian weights, whose blocks are then dealt out at random."""
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(0)
    weights = random.standard_normal((16, _COLUMNS), F32) * 0.02
    blocks, importance = (
        np.empty((weights.size // elements, size), np.uint8),
        np.ones(_COLUMNS, F32),
    )
    extent = map(ctypes.c_int64, (0, *weights.shape))
    library.ggml_quantize_chunk(
        int(kind), weights.ctypes, blocks.ctypes, *extent, importance.ctypes
    )
    return random.choice(blocks, _ROWS * _COLUMNS // elements).reshape(_ROWS, -1)


def _time_decoders(
    library: ctypes.CDLL, kind: gguf.GGMLQuantizationType, rounds: int
) -> list[Timing]:
    blocks = _sample_blocks(library, kind)
    function = getattr(library, "dequantize_row_" + kind.name.lower().replace("_k", "_K"))

    def in_c() -> Array:
        values = np.empty((_ROWS, _COLUMNS), F32)
        function(blocks.ctypes, values.ctypes, ctypes.c_int64(values.size))
        return values

    rivals = {
        "ours": lambda: ggml.dequantize(blocks, kind.name, F32),
        "`gguf.dequantize`": lambda: gguf.dequantize(blocks, kind),
        "ggml's C": in_c,
    }
    if len({run().tobytes() for run in rivals.values()}) > 1:
        raise AssertionError(f"the decoders of {kind.name} disagree")
    return list(time_in_turns(rivals, rounds).values())


def measure(rounds: int) -> Iterator[Row]:
    library = ctypes.CDLL(llama_cpp() / "lib/libggml-base.so")
    timings = {kind.name: _time_decoders(library, kind, rounds) for kind in _TYPES}
    worst = min(timings, key=lambda name: timings[name][1].median / timings[name][0].median)
    yield Row(f"{worst}, the worst of {len(timings)}", *timings[worst][:2], min_speed=10)
    for name in ("Q8_0", "Q4_K", "Q6_K"):
        ours, _, in_c = timings[name]
        yield Row(name, ours, in_c, min_speed=1)
