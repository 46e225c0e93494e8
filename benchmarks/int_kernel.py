"""bfloat16 goes to INT4 and INT8, 8192 x 8192, on one thread, beside our FP8 and NVFP4 kernels."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from benchmarks.table import Row
from benchmarks.timing import time_in_turns
from weighbridge_kernels import floats, fp4, fp8, integers
from weighbridge_kernels.dtypes import BF16, F32

_SIZE = 8192
_GROUP_SIZES = (32, 128)


def _beside(
    rival: str,
    run: Callable[[], object],
    ours: Mapping[str, Callable[[], object]],
    min_speed: float,
    rounds: int,
) -> Iterator[Row]:
    other, *timings = time_in_turns({rival: run, **ours}, rounds).values()
    return (Row(timing.name, timing, other, min_speed=min_speed) for timing in timings)


def measure(rounds: int) -> Iterator[Row]:
    weight = floats.cast(np.random.default_rng(0).standard_normal((_SIZE, _SIZE), F32) * 0.02, BF16)
    to_fp8 = partial(fp8.quantize_rows, weight, fp8.E4M3_MAX)
    to_int8 = partial(integers.quantize_int8, weight, F32, True)
    plain: dict[str, Callable[[], object]] = {"INT8": to_int8}
    searched = {}
    sums = {"Error sums, INT8": partial(integers.row_errors, weight, *to_int8(), None, 8, _SIZE)}
    for size in _GROUP_SIZES:
        name, to_int4 = f"INT4 in groups of {size}", partial(integers.quantize_int4, weight, size)
        plain[name] = partial(to_int4, True, False, BF16)
        searched[f"{name}, searched"] = partial(to_int4, True, True, BF16)
        stored = to_int4(True, False, F32)
        sums[f"Error sums, {name}"] = partial(integers.row_errors, weight, *stored, 4, size)
    unit = fp4.global_scale_for(floats.amax(weight, (_SIZE, _SIZE)).item())
    to_nvfp4 = partial(fp4.quantize_nvfp4, weight, unit, True)
    fp8_sums = partial(fp8.row_errors, weight, *to_fp8(), (1, _SIZE))
    yield from _beside("FP8 per channel", to_fp8, plain, 0.8, rounds)
    yield from _beside("NVFP4, searched", to_nvfp4, searched, 1, rounds)
    yield from _beside("FP8 per channel", fp8_sums, sums, 1, rounds)
