"""The kernels against other people's code: torch's casts, and bytes that other quantizers wrote."""

import itertools

import numpy as np
import pytest
import torch

from tests.golden import golden, to_numpy
from tests.kernels.arrays import assert_same_bits, every_value, hard_inputs
from weighbridge_kernels import floats, fp8
from weighbridge_kernels.dtypes import BF16, E4M3, F16, F32, FLOATS

pytestmark = pytest.mark.usefixtures("instruction_set")

TORCH_DTYPES = {
    BF16: torch.bfloat16,
    F16: torch.float16,
    F32: torch.float32,
    E4M3: torch.float8_e4m3fn,
}
ONE = np.ones((1, 1), F32)
WHOLE = 2**31


def to_torch(array):
    return torch.from_numpy(array.view(np.uint8)).view(TORCH_DTYPES[array.dtype])


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FLOATS, 2)), ids=str)
def test_cast_equals_torch(source, target):
    values = hard_inputs(source)
    expected = to_torch(values).to(TORCH_DTYPES[target])
    assert_same_bits(floats.cast(values, target), to_numpy(expected))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("scale", [1, 0.0123])
def test_quantize_equals_torch(dtype, scale):
    values, scales = hard_inputs(dtype), np.float32([[scale]])
    quotients = to_torch(values).float() / to_torch(scales)
    expected = quotients.clamp(-448, 448).to(torch.float8_e4m3fn)
    assert_same_bits(fp8.quantize(values, scales, values.shape), to_numpy(expected))


def test_golden_casts():
    casts, block = golden("casts"), (WHOLE, WHOLE)
    assert_same_bits(fp8.dequantize(every_value(E4M3), ONE, block), casts["e4m3.decode"])
    assert_same_bits(fp8.quantize(casts["e4m3.in"], ONE, block), casts["e4m3.out"].view(E4M3))
    codes = fp8.quantize(every_value(BF16).reshape(1, -1), ONE, block)
    assert_same_bits(codes, casts["e4m3.out_all_bf16"].view(E4M3))


@pytest.mark.parametrize(
    ("case", "producer", "scale_name", "block", "limit"),
    [
        ("a", "gaudi_f32", "scale_weight", (WHOLE, WHOLE), 224),
        ("b", "gaudi_f32", "scale_weight", (WHOLE, WHOLE), 224),
        ("a", "ct_tensor_f32", "weight_scale", (WHOLE, WHOLE), 448),
        ("b", "ct_tensor_f32", "weight_scale", (WHOLE, WHOLE), 448),
        ("a", "ct_channel_f32", "weight_scale", (1, WHOLE), 448),
        ("b", "ct_channel_f32", "weight_scale", (1, WHOLE), 448),
        ("ragged", "ct_block_f32", "weight_scale", (128, 128), 448),
    ],
)
def test_golden_weights_and_scales(case, producer, scale_name, block, limit):
    tensors = golden("fp8")
    values, expected_scales = tensors[f"{case}.in"], tensors[f"{case}.{producer}.{scale_name}"]
    scales = fp8.scales_for(floats.amax(values, block), limit, expected_scales.dtype)
    assert_same_bits(scales, expected_scales)
    codes = fp8.quantize(values, floats.cast(scales, F32), block)
    assert_same_bits(codes, tensors[f"{case}.{producer}.weight"])


@pytest.mark.parametrize("case", ["a", "b"])
def test_golden_rows_in_one_pass(case):
    tensors = golden("fp8")
    codes, scales = fp8.quantize_rows(tensors[f"{case}.in"], 448)
    assert_same_bits(scales, tensors[f"{case}.ct_channel_f32.weight_scale"])
    assert_same_bits(codes, tensors[f"{case}.ct_channel_f32.weight"])
