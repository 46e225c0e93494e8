"""The products of a running model, against float64 and torch."""

import numpy as np
import pytest
import torch

from tests.kernels.arrays import assert_same_bits, every_value, unaligned_and_read_only
from weighbridge_kernels import products
from weighbridge_kernels.dtypes import E4M3, F32, FLOATS
from weighbridge_kernels.products import Packed

# Rows, depth and columns lie on both sides of a tile, a strip, a step of the depth and a task.
SHAPES = [(1, 1, 1), (4, 33, 63), (7, 769, 65), (47, 16, 200), (48, 800, 17), (271, 70, 130)]


def packed(weight, scales=None, run=64):
    made = Packed.empty(*weight.shape, weight.dtype)
    for top in range(0, len(weight), run):
        rows = slice(top, top + run)
        made.fill(
            top, unaligned_and_read_only(weight[rows]), None if scales is None else scales[rows]
        )
    return made


def multiply(inputs, weight, threads=1):
    outputs = np.full((len(inputs), weight.rows), np.nan, F32)
    products.multiply(inputs, weight, outputs, threads)
    return outputs


@pytest.mark.parametrize("dtype", [*FLOATS, E4M3], ids=str)
def test_a_product_is_that_of_float64(instruction_set, dtype):
    random = np.random.default_rng(0)
    for rows, depth, cols in SHAPES:
        inputs = random.normal(size=(rows, depth)).astype(F32)
        weight = random.normal(size=(cols, depth)).astype(dtype)
        scales = random.uniform(0.5, 2, (cols, 1)).astype(F32) if dtype == E4M3 else None
        values = weight.astype(np.float64) * (1 if scales is None else scales)
        found = multiply(unaligned_and_read_only(inputs), packed(weight, scales), threads=3)
        np.testing.assert_allclose(found, inputs @ values.T, rtol=0, atol=1e-6 * depth)


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(instruction_set):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(300, 800)).astype(F32)
    weight = packed(random.normal(size=(150, 800)).astype(FLOATS[0]))
    whole = multiply(inputs, weight, threads=4)
    assert_same_bits(multiply(inputs, weight), whole)
    assert_same_bits(multiply(inputs[293:], weight), whole[293:])


@pytest.mark.parametrize("rows", [1, 50])
def test_codes_multiply_as_their_decoded_values_do(instruction_set, rows):
    codes = every_value(E4M3).reshape(-1, 1)
    scales = np.linspace(0.001, 3, len(codes), dtype=F32).reshape(-1, 1)
    inputs = np.full((rows, 1), 0.3, F32)
    expected = multiply(inputs, packed(codes.astype(F32) * scales))
    assert_same_bits(multiply(inputs, packed(codes, scales)), expected)


def test_wrong_shapes_are_refused():
    weight = Packed.empty(100, 8, F32)
    with pytest.raises(ValueError, match="strips"):
        weight.fill(0, np.zeros((50, 8), F32))
    with pytest.raises(ValueError, match="panels"):
        weight.fill(0, np.zeros((64, 9), F32))
    with pytest.raises(ValueError, match="panels"):
        multiply(np.zeros((1, 9), F32), weight)
    heads = np.zeros((1, 4, 5, 8), F32)
    for keys in (heads[:, :3], heads[:, :, :4], heads[..., :7], heads[:, :0]):
        with pytest.raises(ValueError, match="keys"):
            products.attend(heads, keys, keys, 1, heads.copy())


@pytest.mark.parametrize(
    ("tokens", "shared", "key_width", "value_width"),
    [(1, 4, 1, 1), (25, 2, 20, 7), (130, 1, 64, 80)],
)
def test_attention_is_torchs(instruction_set, tokens, shared, key_width, value_width):
    torch.manual_seed(0)
    sizes = [(4, key_width), (shared, key_width), (shared, value_width)]
    parts = [3 * torch.randn(2, tokens, *size).transpose(1, 2) for size in sizes]
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(part.double() for part in parts), is_causal=True, scale=0.2, enable_gqa=True
    )
    found = np.full(expected.shape, np.nan, F32)
    products.attend(*(part.numpy() for part in parts), 0.2, found, threads=3)
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4)

    parts[1][0, 0, -1, 0] = torch.nan
    products.attend(*(part.numpy() for part in parts), 0.2, found)
    assert np.isnan(found[0, 0, -1]).all() and np.isfinite(found[:, :, :-1]).all()
