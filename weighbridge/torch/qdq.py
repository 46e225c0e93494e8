"""Quantize-dequantize layers: a runtime's rounding, in ordinary floating-point arithmetic."""

import torch
from torch import nn

from weighbridge.encoding import InputQuantization

_E4M3_MAX = 448.0


def round_inputs(inputs: torch.Tensor, scheme: InputQuantization) -> torch.Tensor:
    if inputs.numel() == 0:
        return inputs
    width = inputs.shape[-1]
    size = {"tensor": inputs.numel(), "token": width, "group": scheme.group_size}
    padding = -width % scheme.group_size if scheme.granularity == "group" else 0
    values = nn.functional.pad(inputs.float(), (0, padding)).reshape(-1, size[scheme.granularity])
    amax = values.abs().amax(dim=-1, keepdim=True)
    scale = (amax / scheme.limit).to(getattr(torch, scheme.scale_dtype)).float()
    scale = torch.where(scale == 0, 1, scale)
    if scheme.codes == "int8":
        codes = (values / scale).round_()
    else:
        codes = (values / scale).clamp_(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)
    rounded = (codes.float() * scale).reshape(*inputs.shape[:-1], -1)
    return rounded[..., :width].to(inputs.dtype)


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
