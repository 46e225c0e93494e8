"""The Triton kernels against the NumPy references and the CPU's kernels."""

import numpy as np
import pytest
import torch

from tests.kernels.arrays import (
    assert_same_bits,
    assert_same_sums,
    every_value,
    hard_inputs,
    ragged_cases,
    unaligned_and_read_only,
)
from tests.kernels.integer_cases import (
    hard_groups,
    near_ties_of_the_search,
    ordinary_groups,
    stored_matrices,
    ties,
)
from weighbridge.storage.parallel import Pool
from weighbridge_kernels import backend, errors, floats, fp4, fp8, integers, swizzle
from weighbridge_kernels.dtypes import BF16, E4M3, F16, F32, FLOATS, I8, U8
from weighbridge_kernels.gpu import fp4 as gpu_fp4
from weighbridge_kernels.gpu import fp8 as gpu_fp8
from weighbridge_kernels.gpu import integers as gpu_integers
from weighbridge_kernels.gpu.host import backend_on
from weighbridge_kernels.reference import errors as reference_errors
from weighbridge_kernels.reference import floats as reference_floats
from weighbridge_kernels.reference import fp4 as reference_fp4
from weighbridge_kernels.reference import fp8 as reference_fp8
from weighbridge_kernels.reference import integers as reference_integers


@pytest.fixture
def on_gpu(device):
    def call(kernel, *arguments):
        assert hasattr(kernel, "__wrapped__"), "this would run on the CPU"
        with backend.using(backend_on(device)):
            return kernel(*arguments)

    return call


@pytest.fixture
def agree(on_gpu):
    """Codes must match even as NaN; of decoded floats, one NaN is as good as another."""

    def check(kernel, reference, *arguments):
        found = on_gpu(kernel, *arguments)
        for expected in (kernel(*arguments), reference(*arguments)):
            pairs = (
                zip(found, expected, strict=True) if type(found) is tuple else [(found, expected)]
            )
            for ours, theirs in pairs:
                if ours is None and theirs is None:
                    continue
                assert_same_bits(ours, theirs)
                assert ours.itemsize > 1 or ours.tobytes() == theirs.tobytes()
        return found

    return check


def reference_blocks(values, block, limit):
    scales = fp8.scales_for(reference_floats.amax(values, block), limit, F32)
    return reference_fp8.quantize(values, scales, block), scales


def normal(shape, dtype=BF16, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def hard_blocks(dtype):
    """A sample of every magnitude, with zeros, subnormals, infinities and NaN, in rows of 32."""
    values = hard_inputs(dtype).reshape(-1)
    values = values[:: len(values) // 3900]
    special = np.zeros((6, 32), dtype)
    special[1:, 3] = [np.inf, -np.inf, np.nan, -0.0, 1]
    return np.concatenate([np.resize(values, (len(values) // 32, 32)), special])


@pytest.mark.parametrize("scale", [1, 0.0123, 2.0**-126, 3e37])
def test_every_bfloat16_gets_its_fp8_code(agree, scale):
    agree(
        fp8.quantize, reference_fp8.quantize, every_value(BF16), np.float32([[scale]]), (256, 256)
    )


def test_every_float16_and_float32_tie_gets_its_fp8_code(agree):
    agree(fp8.quantize, reference_fp8.quantize, every_value(F16), np.float32([[1]]), (256, 256))
    values = np.unique(every_value(E4M3).astype(F32))[:-1]
    bits = np.concatenate([values, (values[1:] + values[:-1]) / 2]).view(np.uint32)
    ties = np.stack([bits - 1, bits, bits + 1]).view(F32)
    agree(fp8.quantize, reference_fp8.quantize, ties, np.float32([[1]]), ties.shape)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_fp8_code_decodes(agree, dtype):
    scales = np.float32([1, 1 + 2**-8, 0.0123, 2**-20, 2**-126, 300, 3e37, 0, np.inf, np.nan])
    codes = every_value(E4M3).repeat(len(scales), axis=0)
    agree(fp8.dequantize, reference_fp8.dequantize, codes, scales[:, None], (1, 256), dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_scales_of_zeros_subnormals_and_non_finite_rows(agree, dtype):
    agree(floats.amax, reference_floats.amax, hard_blocks(dtype), (1, 32))
    agree(fp8.quantize_rows, reference_fp8.quantize_rows, hard_blocks(dtype), 448)


def test_ragged_blocks(agree, on_gpu):
    for weights, block in ragged_cases(12):
        weights = unaligned_and_read_only(weights)
        agree(floats.amax, reference_floats.amax, weights, block)
        codes, scales = agree(fp8.quantize_blocks, reference_blocks, weights, block, 240)
        agree(fp8.quantize, reference_fp8.quantize, weights, scales, block)
        agree(fp8.dequantize, reference_fp8.dequantize, codes, scales, block, weights.dtype)
        stored = weights, codes, scales, block
        assert_same_sums(on_gpu(fp8.row_errors, *stored), reference_fp8.row_errors(*stored))


@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((130, 144), (128, 128)),
        ((3, 5000), (1, 5000)),
        ((1, 40000), (1, 40000)),
        ((45, 1100), (40, 1030)),
        ((1, 1), (128, 128)),
    ],
)
def test_blocks_that_fill_a_tile_or_span_several(agree, shape, block):
    values = normal(shape)
    values[-1, -1] = 9
    codes, scales = agree(fp8.quantize_blocks, reference_blocks, values, block, 448)
    agree(fp8.dequantize, reference_fp8.dequantize, codes, scales, block, F32)


@pytest.mark.parametrize("shape", [(0, 32), (3, 0)])
def test_empty_matrices(agree, shape):
    values = np.zeros(shape, BF16)
    agree(floats.amax, reference_floats.amax, values, (1, 16))
    agree(fp8.quantize_rows, reference_fp8.quantize_rows, values, 448)
    agree(fp4.quantize_mxfp4, fp4.quantize_mxfp4, values)
    agree(integers.quantize_int4, reference_integers.quantize_int4, values, 32, False, True, F16)
    agree(integers.quantize_int8, reference_integers.quantize_int8, values, F16, True)
    agree(errors.row_errors, reference_errors.row_errors, values, values)


@pytest.mark.parametrize("dtype", FLOATS)
def test_fp4_of_hard_and_of_ordinary_blocks(agree, dtype):
    hard, ordinary = hard_blocks(dtype), normal((5, 96), dtype)
    units = [(hard, 1.0), (hard, fp4.SMALLEST_GLOBAL_SCALE), (ordinary, fp4.global_scale_for(3.7))]
    for values, unit in units:
        for search in (False, True):
            agree(fp4.quantize_nvfp4, reference_fp4.quantize_nvfp4, values, unit, search)
        agree(fp4.quantize_mxfp4, reference_fp4.quantize_mxfp4, values)


def test_every_e2m1_tie(agree):
    quarters = (np.arange(-31, 32, dtype=F32) / 4).view(np.uint32)
    blocks = np.full((3 * len(quarters), 32), 6, F32)
    blocks[:, 1] = np.concatenate([quarters - 1, quarters, quarters + 1]).view(F32)
    agree(fp4.quantize_mxfp4, reference_fp4.quantize_mxfp4, blocks)


def test_the_search_adds_in_the_order_of_the_cpu(agree):
    """Each block lies where two scales tie, so that the last bit of a sum chooses."""

    def chosen(values):
        return fp4.quantize_nvfp4(values, 1e-3, True)[1].view(U8)

    low = normal((512, 16), F32)
    high = low * np.float32(1.05)
    for _ in range(24):
        middle = (low + high) / 2
        same = chosen(middle) == chosen(low)
        low, high = np.where(same, middle, low), np.where(same, high, middle)
    assert (chosen(low) != chosen(low[:, ::-1].copy())).sum() > 10
    agree(fp4.quantize_nvfp4, reference_fp4.quantize_nvfp4, low, 1e-3, True)


@pytest.mark.parametrize(
    ("factors", "block"), [(fp4.nvfp4_factors(0.0123), 16), (fp4.MXFP4_FACTORS, 32)]
)
def test_every_fp4_code_decodes_under_every_scale(agree, on_gpu, factors, block):
    nibbles = np.arange(16, dtype=U8)
    codes = np.tile(nibbles | nibbles[::-1] << 4, (256, 1))
    scales = np.arange(256, dtype=U8).repeat(32 // block).reshape(256, -1)
    for dtype in FLOATS:
        agree(fp4.dequantize, reference_fp4.dequantize, codes, scales, factors, block, dtype)
    values = normal((5, 288))
    made = fp4.quantize_mxfp4(values) if block == 32 else fp4.quantize_nvfp4(values, 0.0123, True)
    stored = values, *made, factors, block
    assert_same_sums(on_gpu(fp4.row_errors, *stored), reference_fp4.row_errors(*stored))


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("symmetric", [True, False])
def test_int4_of_hard_and_of_ordinary_groups(agree, symmetric, search):
    hard = [(hard_groups(dtype, 120), 32, dtype) for dtype in FLOATS]
    hard += [(hard_groups(BF16, 120), 32, F16), (ties(7.5), 32, F32)]
    for values, group_size, scale_dtype in [*hard, *list(ordinary_groups())[::4]]:
        arguments = values, group_size, symmetric, search, scale_dtype
        agree(integers.quantize_int4, reference_integers.quantize_int4, *arguments)


@pytest.mark.parametrize(("group_size", "symmetric"), [(32, False), (128, True)])
def test_the_int4_search_adds_in_the_order_of_the_cpu(agree, group_size, symmetric):
    arguments = near_ties_of_the_search(group_size, symmetric), group_size, symmetric, True, F32
    agree(integers.quantize_int4, reference_integers.quantize_int4, *arguments)


@pytest.mark.parametrize(("scale_dtype", "signed"), [(BF16, True), (F16, False), (F32, True)])
def test_int8_of_hard_ragged_and_long_rows(agree, scale_dtype, signed):
    hard = [hard_groups(dtype, 120) for dtype in FLOATS]
    for values in [*hard, ties(127.5), normal((5, 77)), normal((2, 33000))]:
        agree(integers.quantize_int8, reference_integers.quantize_int8, values, scale_dtype, signed)


def test_integer_codes_decode_in_any_groups(agree, on_gpu):
    long_rows = *integers.quantize_int4(normal((2, 4224)), 128, False, False, F32), 4, 128, 4224
    for index, (*stored, columns) in enumerate([*list(stored_matrices())[::2], long_rows]):
        dtype = FLOATS[index // 3 % 3]
        agree(integers.dequantize, reference_integers.dequantize, *stored, columns, dtype)
        compared = normal((len(stored[0]), columns), dtype), *stored
        sums = on_gpu(integers.row_errors, *compared)
        assert_same_sums(sums, reference_integers.row_errors(*compared))


def test_error_sums_at_any_magnitude(on_gpu):
    expected = normal((6, 300), F32) * np.float32([1, 1e-42, 1e37, 1, 1, 1])[:, None]
    found = expected.astype(BF16)
    expected[3] = found[3]
    found[4, 7], found[5, 299] = np.nan, np.inf
    sums = on_gpu(errors.row_errors, expected, found)
    assert_same_sums(sums[:4], reference_errors.row_errors(expected[:4], found[:4]))
    assert (sums[:3, 1] > 0).all() and sums[3, 1] == 0 and not np.isfinite(sums[4:, 1]).any()


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (130, 9)])
def test_swizzle(agree, shape):
    scales = np.random.default_rng(0).integers(1, 127, shape, U8).view(E4M3)
    agree(swizzle.swizzle, swizzle.swizzle, scales)


def test_a_pool_s_threads_share_the_backend(device):
    bands = [normal((4, 256), seed=seed) for seed in range(12)]
    with backend.using(backend_on(device)), Pool(remote=True) as pool:
        found = list(pool.map(lambda band: fp8.quantize_rows(band, 448)[0].tobytes(), bands))
    assert found == [fp8.quantize_rows(band, 448)[0].tobytes() for band in bands]


def test_offsets_past_32_bits(device, monkeypatch):
    """Without a GPU only the last program runs, and the other pages are never touched."""
    from weighbridge_kernels.gpu import launch

    if device.type == "cpu":
        from triton.runtime.interpreter import interpreter_builder as builder

        def last_program_only(kernel, programs, *arguments, **constants):
            monkeypatch.setattr(builder, "set_grid_idx", lambda *_: None)
            monkeypatch.setattr(builder, "grid_idx", (programs - 1, 0, 0), raising=False)
            launch.launch(kernel, 1, *arguments, **constants)

        for module in ("tiling", "fp4", "integers"):
            monkeypatch.setattr(f"weighbridge_kernels.gpu.{module}.launch", last_program_only)
    values = torch.empty(((1 << 19) + 1, 4096), dtype=torch.float16, device=device)
    last = normal((1, 4096), F16)
    values[-1:] = torch.from_numpy(last)

    def tail(made):
        return made[0][-1].view(torch.uint8).cpu().numpy().tobytes()

    assert tail(gpu_fp8.quantize_rows(values, 448)) == fp8.quantize_rows(last, 448)[0].tobytes()
    assert tail(gpu_fp4.quantize_mxfp4(values)) == fp4.quantize_mxfp4(last)[0].tobytes()
    found = tail(gpu_integers.quantize_int4(values, 128, True, False, torch.float32))
    assert found[-1024:] == integers.quantize_int4(last, 128, True, False, F32)[0].tobytes()[-1024:]


CODES, SCALES, ZEROS = np.ones((2, 32), U8), np.ones((2, 2), F32), np.ones((2, 2), U8)


@pytest.mark.parametrize(
    ("error", "kernel", "arguments"),
    [
        (TypeError, floats.amax, (np.ones((2, 2), U8), (1, 1))),
        (ValueError, floats.amax, (np.ones(2, F32), (1, 1))),
        (ValueError, floats.amax, (np.ones((2, 2), F32), (0, 1))),
        (ValueError, fp8.quantize, (np.ones((2, 2), F32), np.ones((1, 1), F32), (1, 2))),
        (ValueError, fp8.quantize_rows, (np.ones((2, 2), F32), 449)),
        (ValueError, fp4.quantize_nvfp4, (np.ones((2, 24), F32), 1, False)),
        (ValueError, fp4.quantize_nvfp4, (np.ones((2, 16), F32), 0, False)),
        (
            ValueError,
            fp4.dequantize,
            (np.ones((2, 16), U8), np.ones((2, 1), U8), fp4.MXFP4_FACTORS, 16),
        ),
        (ValueError, integers.quantize_int4, (np.ones((2, 32), F32), 16, True, False, F32)),
        (ValueError, integers.quantize_int4, (np.ones((2, 32), F32), 64, True, False, F32)),
        (TypeError, integers.quantize_int8, (np.ones((2, 32), F32), U8, True)),
        (ValueError, integers.dequantize, (CODES, SCALES, None, 3, 32, 64)),
        (ValueError, integers.dequantize, (CODES, SCALES, None, 4, 0, 64)),
        (ValueError, integers.dequantize, (CODES, SCALES, None, 4, 33, 65)),
        (ValueError, integers.dequantize, (CODES, SCALES, None, 4, 16, 64)),
        (ValueError, integers.dequantize, (CODES, SCALES, ZEROS[:1], 4, 32, 64)),
        (ValueError, integers.dequantize, (CODES.view(I8), SCALES, ZEROS, 4, 32, 64)),
        (ValueError, integers.row_errors, (np.ones((1, 64), F32), CODES, SCALES, None, 4, 32)),
        (ValueError, errors.row_errors, (np.ones((2, 3), F32), np.ones((2, 2), F32))),
    ],
)
def test_wrong_arguments_are_refused_as_on_the_cpu(on_gpu, error, kernel, arguments):
    with pytest.raises(error):
        kernel(*arguments)
    with pytest.raises(error):
        on_gpu(kernel, *arguments)
