"""The kernels against other people's code: torch's casts, and bytes that other quantizers wrote."""

import itertools

import numpy as np
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams

from tests.golden import golden, to_numpy
from tests.kernels.arrays import assert_same_bits, every_value, hard_inputs
from weighbridge_kernels import floats, fp8, integers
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


def by_compressed_tensors(values, bits, group_size, symmetric, scale_dtype):
    """The result is its codes, scales, zeros and decoded values, all worked out in float32."""
    weight = to_torch(values).float()
    arguments = QuantizationArgs(
        num_bits=bits,
        symmetric=symmetric,
        strategy="group",
        group_size=group_size,
        scale_dtype=TORCH_DTYPES[scale_dtype],
    )
    groups = weight.unflatten(1, (-1, group_size))
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
    codes = quantize(weight, scales.float(), zeros, arguments, dtype=torch.int8)
    decoded = dequantize(codes, scales.float(), zeros, arguments)
    return codes, to_numpy(scales.to(TORCH_DTYPES[scale_dtype])), zeros.numpy(), decoded.numpy()


def weights(dtype):
    values = np.random.default_rng(0).standard_t(5, (96, 384)) / 20
    values[0], values[1] = abs(values[0]), -abs(values[1])
    return values.astype(dtype)


# With narrower scales, it finds a zero from the scale before rounding, and we from the stored one.
@pytest.mark.parametrize(
    ("symmetric", "scale_dtype"), [(True, BF16), (True, F16), (True, F32), (False, F32)], ids=str
)
@pytest.mark.parametrize(("dtype", "group_size"), [(BF16, 128), (F16, 64), (F32, 32)], ids=str)
def test_plain_int4_equals_compressed_tensors(dtype, group_size, symmetric, scale_dtype):
    values = weights(dtype)
    their_codes, their_scales, their_zeros, their_values = by_compressed_tensors(
        values, 4, group_size, symmetric, scale_dtype
    )
    codes, scales, zeros = integers.quantize_int4(values, group_size, symmetric, False, scale_dtype)
    assert_same_bits(scales, their_scales)
    np.testing.assert_array_equal(8 if symmetric else zeros, their_zeros + 8)
    np.testing.assert_array_equal(codes.view(np.int32), pack_to_int32(their_codes, 4).numpy())
    decoded = integers.dequantize(codes, scales.astype(F32), zeros, 4, group_size, 384)
    np.testing.assert_array_equal(decoded, their_values)


@pytest.mark.parametrize(("dtype", "scale_dtype"), list(itertools.product(FLOATS, FLOATS)), ids=str)
def test_int8_equals_compressed_tensors(dtype, scale_dtype):
    values = weights(dtype)
    their_codes, their_scales, _, _ = by_compressed_tensors(values, 8, 384, True, scale_dtype)
    codes, scales = integers.quantize_int8(values, scale_dtype, True)
    assert_same_bits(scales, their_scales)
    np.testing.assert_array_equal(codes, their_codes.numpy())
    packed = integers.quantize_int8(values, scale_dtype, False)[0].view(np.int32)
    np.testing.assert_array_equal(packed, pack_to_int32(their_codes, 8).numpy())
