"""The kernel that rounds activations, against the same in torch on the CPU."""

import pytest
import torch

from tests.kernels.activation_cases import SCHEMES, inputs
from tests.kernels.arrays import assert_same_bits
from weighbridge.torch import qdq
from weighbridge.torch.arrays import to_numpy


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_the_kernel_rounds_as_torch_does(device, monkeypatch, scheme):
    static = scheme.static_scale and scheme.static_scale()
    in_torch = qdq._round_in_torch
    monkeypatch.delattr(qdq, "_round_in_torch")
    for values in inputs():
        found = qdq.round_inputs(values.to(device), scheme, static)
        assert_same_bits(to_numpy(found.cpu()), to_numpy(in_torch(values, scheme, static)))


def test_inputs_that_need_a_gradient_stay_in_torch(device):
    values = torch.ones((2, 16), device=device, requires_grad=True)
    assert qdq.round_inputs(values, SCHEMES["int8"]).requires_grad
