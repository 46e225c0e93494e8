"""Quantize-dequantize layers: a runtime's rounding, in ordinary floating-point arithmetic."""

import torch
from torch import nn

from weighbridge.encoding import InputQuantization

_E4M3_MAX = 448.0


def round_inputs(inputs: torch.Tensor, scheme: InputQuantization) -> torch.Tensor:
    values = inputs.float()
    if values.numel() == 0:
        return inputs
    per_token = scheme.granularity == "token"
    amax = values.abs().amax(dim=-1, keepdim=True) if per_token else values.abs().amax()
    scale = (amax / scheme.limit).to(getattr(torch, scheme.scale_dtype)).float()
    scale = torch.where(scale == 0, 1, scale)
    codes = (values / scale).clamp_(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)
    return (codes.float() * scale).to(inputs.dtype)


class QdqLinear(nn.Linear):
    """Takes the place of `linear`, whose weight is the dequantized one, and rounds its input."""

    def __init__(self, linear: nn.Linear, inputs: InputQuantization) -> None:
        super().__init__(linear.in_features, linear.out_features, bias=False, device="meta")
        self.weight, self.bias = linear.weight, linear.bias
        self.inputs = inputs

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(round_inputs(input, self.inputs))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, inputs={self.inputs}"
