"""The FP4 kernels against their references, and against bytes that other quantizers wrote."""

import numpy as np
import pytest

from tests.golden import golden
from tests.kernels.arrays import (
    assert_same_bits,
    assert_same_sums,
    fp4_cases,
    unaligned_and_read_only,
)
from weighbridge_kernels import fp4
from weighbridge_kernels.dtypes import BF16, F32, FLOATS, U8
from weighbridge_kernels.reference import fp4 as reference

pytestmark = pytest.mark.usefixtures("instruction_set")


def global_scale(*tensors):
    return fp4.global_scale_for(max(float(np.abs(t.astype(F32)).max()) for t in tensors))


def assert_same_bytes(found, expected):
    for first, second in zip(found, expected, strict=True):
        np.testing.assert_array_equal(first.view(U8), second.view(U8))


def test_quantizers_equal_their_references():
    for values, unit in fp4_cases():
        given = unaligned_and_read_only(values)
        for search in (False, True):
            expected = reference.quantize_nvfp4(values, unit, search)
            assert_same_bytes(fp4.quantize_nvfp4(given, unit, search), expected)
        if values.shape[1] % 32 == 0:
            assert_same_bytes(fp4.quantize_mxfp4(given), reference.quantize_mxfp4(values))


@pytest.mark.parametrize(
    ("factors", "block"), [(fp4.nvfp4_factors(0.0123), 16), (fp4.MXFP4_FACTORS, 32)]
)
def test_every_code_decodes_under_every_scale(factors, block):
    codes = np.tile(np.arange(256, dtype=U8), (256, 1))
    scales = np.arange(256, dtype=U8).repeat(512 // block).reshape(256, -1)
    for dtype in FLOATS:
        stored = (codes, scales, factors, block, dtype)
        assert_same_bits(fp4.dequantize(*stored), reference.dequantize(*stored))


def test_row_errors_equal_their_reference():
    for values, unit in fp4_cases(hard=False):
        stored = (*fp4.quantize_nvfp4(values, unit, True), fp4.nvfp4_factors(unit), 16)
        assert_same_sums(fp4.row_errors(values, *stored), reference.row_errors(values, *stored))


def test_golden_e2m1_casts():
    casts = golden("casts")
    values = casts["e2m1.in"].reshape(-1)
    # At this size every block takes the largest scale, 448, and so a divisor of exactly 1.
    blocks = np.full((len(values), 16), 1e6, F32)
    blocks[:, 0] = np.clip(values, -1e6, 1e6)
    unit = np.float32(1 / 448)
    assert unit * np.float32(448) == 1
    codes, _ = fp4.quantize_nvfp4(blocks, float(unit), False)
    np.testing.assert_array_equal(codes[:, 0] & 15, casts["e2m1.out_modelopt"].reshape(-1))
    assert_same_bits(fp4.MXFP4_FACTORS, casts["e8m0.decode"])


@pytest.mark.parametrize("case", ["a", "b"])
def test_golden_nvfp4(case):
    tensors = {name.removeprefix(f"{case}."): array for name, array in golden("nvfp4").items()}
    unit = global_scale(tensors["in"])
    assert unit == tensors["modelopt.weight_scale_2"].item()
    stored = fp4.quantize_nvfp4(tensors["in"], unit, False)
    assert_same_bytes(stored, (tensors["modelopt.weight"], tensors["modelopt.weight_scale"]))
    decoded = fp4.dequantize(*stored, fp4.nvfp4_factors(unit), 16)
    np.testing.assert_array_equal(decoded, tensors["modelopt.dequant"])

    theirs = tensors["ct_f32.weight_packed"], tensors["ct_f32.weight_scale"]
    factors = fp4.nvfp4_factors(tensors["ct_f32.weight_global_scale"].item(), inverted=True)
    assert_same_bits(fp4.dequantize(*theirs, factors, 16, BF16), tensors["ct_f32.dequant"])


def test_golden_mxfp4():
    tensors = golden("mxfp4")
    expected = tensors["a.ct.weight"], tensors["a.ct.scale"]
    assert_same_bytes(fp4.quantize_mxfp4(tensors["a.in"]), expected)


@pytest.mark.parametrize("draw", ["standard_normal", "laplace"])
def test_search_gains_over_a_decibel_and_harms_no_block(draw):
    values = getattr(np.random.default_rng(0), draw)(size=(8192, 16)).astype(BF16)
    unit = global_scale(values)

    def noise(search):
        stored = fp4.quantize_nvfp4(values, unit, search)
        return fp4.row_errors(values, *stored, fp4.nvfp4_factors(unit), 16)[:, 1]

    assert (noise(True) <= noise(False) * 1.0001).all()
    gain = 10 * np.log10(noise(False).sum() / noise(True).sum())
    assert gain > (1.2 if draw == "standard_normal" else 1)


def test_wrong_arguments_are_refused():
    with pytest.raises(ValueError, match="whole blocks"):
        fp4.quantize_nvfp4(np.ones((2, 200), F32), 1, False)
    with pytest.raises(ValueError, match="whole blocks"):
        fp4.quantize_mxfp4(np.ones((2, 48), F32))
    with pytest.raises(ValueError, match="global_scale"):
        fp4.quantize_nvfp4(np.ones((2, 16), F32), 0, False)
    with pytest.raises(ValueError, match="scales"):
        fp4.dequantize(np.ones((2, 16), U8), np.ones((2, 1), U8), fp4.MXFP4_FACTORS, 16)
    with pytest.raises(ValueError, match="block"):
        fp4.dequantize(np.ones((2, 4), U8), np.ones((2, 1), U8), fp4.MXFP4_FACTORS, 8)
