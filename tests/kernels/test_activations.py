"""The kernel that rounds activations, against the same in torch."""

import pytest
import torch

from tests.kernels.activation_cases import SCHEMES, inputs
from tests.kernels.arrays import assert_same_bits, hard_inputs
from weighbridge.torch import qdq
from weighbridge_kernels.dtypes import BF16


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_the_kernel_rounds_as_torch_does(instruction_set, monkeypatch, scheme):
    static, in_torch = scheme.static_scale and scheme.static_scale(), qdq.round_inputs
    monkeypatch.delattr(qdq, "round_inputs")
    every_bfloat16 = torch.from_numpy(hard_inputs(BF16).astype("float32")).reshape(-1, 32)
    for values in (*inputs(), every_bfloat16):
        found = qdq.round_inputs_natively(values.float(), scheme, static)
        assert_same_bits(found.numpy(), in_torch(values.float(), scheme, static).numpy())
