"""Holds the rounding of int8 inputs against that of compressed-tensors."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

from weighbridge.checkpoint.encoding import InputQuantization
from weighbridge.torch.qdq import round_inputs

INPUTS = torch.randn(2, 9, 96, generator=torch.Generator().manual_seed(0)) + 0.7


@pytest.mark.parametrize("strategy", ["token", "tensor"])
@pytest.mark.parametrize("symmetric", [True, False])
def test_dynamic_inputs(strategy, symmetric):
    theirs = QuantizationArgs(num_bits=8, strategy=strategy, symmetric=symmetric, dynamic=True)
    scale, zero = compute_dynamic_scales_and_zp(INPUTS, theirs, torch.nn.Linear(1, 1))
    ours = InputQuantization(strategy, 127.5, codes="int8", is_symmetric=symmetric)
    torch.testing.assert_close(
        round_inputs(INPUTS, ours), fake_quantize(INPUTS, scale, zero, theirs)
    )


@pytest.mark.parametrize("zero", [0, -37])
def test_static_inputs_are_clipped_to_the_codes_that_exist(zero):
    theirs = QuantizationArgs(num_bits=8, strategy="tensor", symmetric=not zero)
    expected = fake_quantize(INPUTS, torch.tensor([0.01]), torch.tensor([zero]), theirs)
    ours = InputQuantization(
        "tensor", 127.5, codes="int8", is_symmetric=not zero, static_zero=lambda: zero
    )
    assert expected.max() < INPUTS.max() - 1
    torch.testing.assert_close(round_inputs(INPUTS, ours, 0.01), expected)
