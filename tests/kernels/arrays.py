"""Inputs for kernel tests, and the comparison of their results."""

import numpy as np

from weighbridge_kernels import fp4
from weighbridge_kernels.dtypes import BF16, E4M3, F16, F32, FLOATS


def every_value(dtype):
    """Every bit pattern of an 8-bit or 16-bit type, in order, in rows of 256."""
    patterns = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
    return patterns.view(dtype).reshape(-1, 256)


@np.errstate(all="ignore")
def rounding_boundaries():
    """One float32 row: each value of the narrower types, each tie, and their neighbours."""
    points = [np.float32([65520, np.inf, np.nan])]
    for dtype in (BF16, F16, E4M3):
        values = every_value(dtype).astype(np.float64)
        values = np.unique(values[np.isfinite(values)])
        points += [values.astype(F32), ((values[:-1] + values[1:]) / 2).astype(F32)]
    bits = np.concatenate(points).view(np.uint32)
    return np.concatenate([bits - 1, bits, bits + 1]).view(F32).reshape(1, -1)


def hard_inputs(dtype):
    return rounding_boundaries() if dtype == F32 else every_value(dtype)


def ragged_cases(count=40):
    """Seeded (weights, block) pairs whose sizes rarely divide by each other or by a vector."""
    for seed in range(count):
        random = np.random.default_rng(seed)
        rows, cols = random.integers(1, 12), random.integers(1, 200)
        weights = random.normal(size=(rows, cols)) * 10.0 ** random.uniform(-4, 2, (rows, 1))
        block = (int(random.integers(1, 14)), int(random.choice([1, 3, 16, 37, 128, 1000])))
        yield weights.astype(FLOATS[seed % 3]), block


def fp4_cases(hard=True):
    """Seeded (weights, global scale) pairs whose count of blocks rarely fills the last vector."""
    for weights, _ in ragged_cases():
        widened = np.tile(weights, 16)
        yield widened, fp4.global_scale_for(float(np.abs(widened.astype(F32)).max()))
    yield np.zeros((0, 32), BF16), 1.0
    yield np.zeros((3, 32), BF16), 1.0
    for dtype in FLOATS if hard else ():
        values = hard_inputs(dtype).reshape(-1)[:: 7 if dtype == F32 else 1]
        for unit in (1.0, fp4.SMALLEST_GLOBAL_SCALE):
            yield np.resize(values, (len(values) // 32, 32)), unit


def unaligned_and_read_only(array):
    """A copy at an odd address, as a tensor in a file's bytes may be."""
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@np.errstate(invalid="ignore")
def assert_same_bits(found, expected):
    """Tells 0 from -0, but not one NaN from another."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(~np.isnan(found), numbers)
    bits = f"u{found.itemsize}"
    np.testing.assert_array_equal(found.view(bits)[numbers], expected.view(bits)[numbers])


def assert_same_sums(found, expected):
    """The products' sum may cancel, so its tolerance follows the size of its terms."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(found[:, :2], expected[:, :2], rtol=5e-6)
    signal, noise, product = expected.T
    candidate_norm = np.sqrt(np.abs(noise - signal + 2 * product))
    tolerance = 5e-6 * (np.sqrt(signal) * candidate_norm + np.abs(product))
    assert (np.abs(found[:, 2] - product) <= tolerance).all()


def staircase_cases():
    """(values, scales, block): each row has a scale, and all the bfloat16 values that it reaches.

    Among the scales are all those of a bfloat16 maximum, under which quotients often tie.
    """
    random = np.random.default_rng(0)
    maxima = np.arange(128, 256, dtype=F32)
    ordinary = [maxima / 448, maxima / 240, maxima, random.uniform(1, 2, 400).astype(F32)]
    scales = np.concatenate([*ordinary, np.nextafter(maxima, 0), np.nextafter(maxima, 999)])
    scales = np.ldexp(scales, random.integers(-122, 112, len(scales)))[:, None]
    lowest = (scales.view(np.uint32) >> 16).astype(np.int64) - 12 * 128 - random.integers(32)
    magnitudes = np.clip(lowest + np.arange(23 * 128), 0, 0x7FFF)
    values = (magnitudes | random.integers(2, size=magnitudes.shape) << 15).astype(np.uint16)
    yield values.view(BF16), scales, (1, values.shape[1])
    # More blocks side by side than the kernel takes at once, with ragged edges.
    values = random.normal(size=(5, 300 * 64 + 40)).astype(BF16)
    yield values, random.uniform(0.005, 0.02, (3, 301)).astype(F32), (2, 64)
