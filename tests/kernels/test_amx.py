import numpy as np
import pytest

from tests.golden import golden
from tests.kernels.arrays import unaligned_and_read_only
from weighbridge_kernels import amx
from weighbridge_kernels.dtypes import BF16, E4M3, F16, F32, I8, U8
from weighbridge_kernels.reference import amx as reference

pytestmark = pytest.mark.usefixtures("instruction_set")


def random_bits(shape, dtype, seed=0):
    """NaNs with any payload included: packing moves bits."""
    size = int(np.prod(shape)) * dtype.itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(size), dtype).reshape(shape)


def assert_same_bytes(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def test_every_vector_of_sglangs_packer():
    vectors = golden("amx")
    cases = {name.partition(".")[0] for name in vectors}
    assert len(cases) == 12
    for case in cases:
        plain, packed = vectors[f"{case}.in"], vectors[f"{case}.out"]
        is_scale = case == "mxscale"
        assert_same_bytes((amx.pack_scales if is_scale else amx.pack)(plain), packed)
        restored = (amx.unpack_scales if is_scale else amx.unpack)(packed)
        assert_same_bytes(restored.astype(plain.dtype), plain)


@pytest.mark.parametrize("dtype", amx.WEIGHT_DTYPES, ids=str)
def test_any_shape_packs_as_the_reference_and_unpacks_exactly(dtype):
    for seed in range(25):
        random = np.random.default_rng(seed)
        rows = (32 if dtype in (I8, U8) else 16) * int(random.integers(1, 7))
        cols = (16 if dtype == U8 else 32) * int(random.integers(1, 10))
        shape = (3, rows, cols) if seed % 2 else (rows, cols)
        weight = unaligned_and_read_only(random_bits(shape, dtype, seed))
        packed = amx.pack(weight)
        assert_same_bytes(packed, reference.pack(weight))
        assert_same_bytes(amx.unpack(unaligned_and_read_only(packed)), weight)


def test_scales_with_any_number_of_groups():
    for groups in (1, 3, 16, 17, 90):
        scales = random_bits((2, 64, groups), U8, groups)
        assert_same_bytes(amx.pack_scales(scales), reference.pack_scales(scales))
        assert_same_bytes(amx.unpack_scales(amx.pack_scales(scales)), scales)


@pytest.mark.parametrize("dtype", [BF16, F16, E4M3, I8], ids=str)
def test_fewer_than_16_rows_become_a_float32_transpose(dtype):
    for rows, cols in [(1, 32), (8, 64), (15, 37)]:
        weight = np.random.default_rng(rows).normal(0, 9, (rows, cols)).astype(dtype)
        assert_same_bytes(amx.pack(weight), weight.T.astype(F32, order="C"))
        assert_same_bytes(amx.unpack(amx.pack(weight)), weight.astype(F32))


def load_tile(memory, address, stride, rows, row_bytes):
    """TILELOADD."""
    assert rows <= 16 and row_bytes <= 64
    return np.stack([memory[address + row * stride :][:row_bytes] for row in range(rows)])


def dot_product(sums, a, b):
    """TDPBF16PS and TDPBUSD: C[m][n] += A[m].dword[k] . B[k].dword[n], lane by lane."""
    lanes = 4 // a.itemsize
    for k in range(len(b)):
        for lane in range(lanes):
            column, row = a[:, lanes * k + lane], b[k, lane::lanes]
            sums += np.outer(column.astype(sums.dtype), row.astype(sums.dtype))


def tile_gemm(x, packed, depth, sum_dtype):
    """Walks the weight as SGLang's GEMM does: blocks of 32 channels, each two tiles wide."""
    memory, channels = packed.reshape(-1).view(U8), len(packed)
    result = np.zeros((len(x), channels), sum_dtype)
    for first in range(0, channels, 16):
        block = first // 32 * 32
        width = min(32, channels - block)
        start = block * packed[0].nbytes + (first - block) * 4
        sums = result[:, first : first + 16]
        for dword in range(0, depth * x.itemsize // 4, 16):
            count = min(16, depth * x.itemsize // 4 - dword)
            a = load_tile(x.reshape(-1).view(U8), dword * 4, x[0].nbytes, len(x), count * 4)
            b = load_tile(memory, start + dword * width * 4, width * 4, count, 64)
            dot_product(sums, a.view(x.dtype), b.view(packed.dtype))
        if packed.dtype == I8:
            sums -= memory[start + width * depth :][:64].view("<i4")
    return result


def test_tile_instructions_multiply_by_packed_bfloat16():
    random = np.random.default_rng(0)
    x, weight = (random.normal(size=(rows, 96)).astype(BF16) for rows in (5, 80))
    expected = x.astype(float) @ weight.astype(float).T
    np.testing.assert_allclose(tile_gemm(x, amx.pack(weight), 96, F32), expected, atol=1e-4)
    assert not np.allclose(tile_gemm(x, weight, 96, F32), expected, atol=1)


def test_tile_instructions_multiply_by_packed_int8():
    x, weight = random_bits((5, 160), I8, 1), random_bits((64, 160), I8, 2)
    unsigned = (x.astype(int) + 128).astype(U8)
    found = tile_gemm(unsigned, amx.pack(weight), 160, np.int32)
    np.testing.assert_array_equal(found, x.astype(int) @ weight.astype(int).T)


@pytest.mark.parametrize(
    ("shape", "dtype", "error", "text"),
    [
        ((32, 32), F32, TypeError, "float32"),
        ((24, 32), BF16, ValueError, "24 output channels"),
        ((32, 48), BF16, ValueError, "48 input channels"),
        ((48, 32), I8, ValueError, "multiple of 32"),
        ((48, 32), U8, ValueError, "multiple of 32"),
        ((2, 8, 32), BF16, ValueError, "8 output channels"),
        ((32,), BF16, ValueError, "1 dimensions"),
    ],
)
def test_what_has_no_packed_form_is_refused(shape, dtype, error, text):
    for function in (amx.pack, amx.unpack) if dtype != I8 else (amx.pack,):
        with pytest.raises(error, match=text):
            function(np.zeros(shape, dtype))


def test_a_wrong_compensation_is_refused():
    packed = amx.pack(random_bits((64, 32), I8))
    packed[-1, -1] ^= 1
    with pytest.raises(ValueError, match="compensation"):
        amx.unpack(packed)
