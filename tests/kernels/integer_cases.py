"""These inputs of the integer kernels serve the tests on the CPU, on the GPU and under QEMU."""

import itertools

import numpy as np

from tests.kernels.arrays import hard_inputs
from weighbridge_kernels import integers
from weighbridge_kernels.dtypes import F32, FLOATS, I8, U8


def ordinary_groups():
    """Each case is (values, group size, scale dtype). Its groups rarely fill the last vector."""
    kinds = itertools.product(FLOATS, integers.INT4_GROUP_SIZES, FLOATS)
    for seed, (dtype, group_size, scale_dtype) in enumerate(kinds):
        random = np.random.default_rng(seed)
        rows, cols = random.integers(1, 12), group_size * random.integers(1, 8)
        values = random.standard_t(5, (rows, cols)) + random.choice([0, 0, -5, 5], (rows, 1))
        values *= 10.0 ** random.uniform(-7, 2, (rows, 1))
        yield values.astype(dtype), group_size, scale_dtype


def hard_groups(dtype, count=2000):
    """The rows of 32 hold every magnitude, with one sign and with both, and then special values."""
    values = hard_inputs(dtype).reshape(-1)
    values = np.resize(values[:: max(1, len(values) // (32 * count))], (count, 32))
    values[::3, ::5] = -values[::3, ::5]
    special = np.zeros((8, 32), dtype)
    special[1:7, 3] = [np.inf, -np.inf, np.nan, -np.nan, -0.0, 1]
    special[7, :2] = np.nextafter(np.array([np.inf, -np.inf], dtype), np.zeros(2, dtype))
    return np.concatenate([values, special])


def ties(limit):
    """Under a scale of 1, each row has a value on or beside the edge between two codes."""
    edges = np.arange(-limit, limit + 1, dtype=F32).view(np.uint32)
    rows = np.full((3 * len(edges), 32), limit, F32)
    rows[:, 1] = np.concatenate([edges - 1, edges, edges + 1]).view(F32).clip(-limit, limit)
    return rows


def near_ties_of_the_search(group_size, symmetric):
    """Each group lies where two candidates tie, so that the last bit of a sum chooses."""

    def chosen(values):
        return integers.quantize_int4(values, group_size, symmetric, True, F32)[1]

    low, high = np.random.default_rng(0).uniform(-1, 1, (2, 128, group_size)).astype(F32)
    low[:, :2] = high[:, :2] = 1.1, -1.2
    for _ in range(26):
        middle = (low + high) / 2
        same = chosen(middle) == chosen(low)
        low, high = np.where(same, middle, low), np.where(same, high, middle)
    assert (chosen(low) != chosen(np.roll(low, 1, axis=1))).sum() > 5
    return low


def stored_matrices():
    """Each case is the arguments of `dequantize`, with padded rows and scales of either sign."""
    kinds = itertools.product((4, 8), (1, 5, 16, 32, 37, 128, 1000), ("middle", "zeros", "signed"))
    for seed, (bits, group_size, kind) in enumerate(kinds):
        random = np.random.default_rng(seed)
        rows, columns = int(random.integers(1, 6)), int(random.integers(1, 300))
        for width in (columns, 256):
            codes = random.integers(256, size=(rows, -(-width * bits // 8) + seed % 4), dtype=U8)
            grid = rows, -(-width // group_size)
            scales = random.normal(size=grid) * 10.0 ** random.choice([-30, -2, 0, 4], (rows, 1))
            zeros = random.integers(1 << bits, size=grid, dtype=U8) if kind == "zeros" else None
            codes = codes.view(I8) if kind == "signed" else codes
            yield codes, scales.astype(F32), zeros, bits, group_size, width
