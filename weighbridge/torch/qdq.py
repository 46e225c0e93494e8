"""Quantize-dequantize layers: a runtime's rounding, in ordinary floating-point arithmetic."""

import torch
from torch import nn

from weighbridge.checkpoint.encoding import InputQuantization
from weighbridge.torch.arrays import is_native
from weighbridge_kernels import activations
from weighbridge_kernels.fp4 import E2M1_MAX
from weighbridge_kernels.fp8 import E4M3_MAX
from weighbridge_kernels.gpu import support

_INT8 = torch.iinfo(torch.int8)


def round_inputs(
    inputs: torch.Tensor, scheme: InputQuantization, static_scale: float | None = None
) -> torch.Tensor:
    """`static_scale` is the value of the scheme's own, where it has one."""
    if inputs.numel() == 0:
        return inputs
    is_fused = scheme.is_symmetric and _suits_triton(inputs)
    round_them = _round_in_triton if is_fused else _round_in_torch
    return round_them(inputs, scheme, static_scale)


def round_inputs_natively(
    inputs: torch.Tensor, scheme: InputQuantization, static_scale: float | None = None
) -> torch.Tensor:
    """Gives what `round_inputs` does, through a kernel on the CPU too. No tracer can follow it."""
    if not (is_native(inputs) and scheme.is_symmetric) or support.is_interpreting():
        return round_inputs(inputs, scheme, static_scale)
    is_whole = scheme.granularity == "tensor" and static_scale is None
    matrix = inputs.contiguous().numpy().reshape((1, -1) if is_whole else (-1, inputs.shape[-1]))
    rounded = torch.empty(inputs.shape)
    activations.round_rows(
        matrix,
        scheme.group_size if scheme.granularity == "group" else matrix.shape[1],
        scheme.codes,
        scheme.scale_dtype,
        scheme.limit,
        _largest_code(scheme),
        static_scale,
        rounded.numpy().reshape(matrix.shape),
        torch.get_num_threads(),
    )
    return rounded


def _suits_triton(inputs: torch.Tensor) -> bool:
    """Autograd and tracers cannot see into the kernel."""
    is_watched = torch.compiler.is_compiling() or inputs.requires_grad
    is_plain = type(inputs) is torch.Tensor and inputs.dtype != torch.float64
    return not is_watched and is_plain and support.obstacle(inputs.device) is None


def _round_in_triton(
    inputs: torch.Tensor, scheme: InputQuantization, static_scale: float | None
) -> torch.Tensor:
    from weighbridge_kernels.gpu.activations import round_blocks

    matrix = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    rows, cols = matrix.shape
    blocks = {"tensor": (rows, cols), "token": (1, cols), "group": (1, scheme.group_size)}
    kinds, limits = (scheme.codes, scheme.scale_dtype), (scheme.limit, _largest_code(scheme))
    rounded = round_blocks(matrix, blocks[scheme.granularity], *kinds, *limits, static_scale)
    return rounded.view(inputs.shape)


def _largest_code(scheme: InputQuantization) -> float:
    return scheme.limit if scheme.static_scale else E4M3_MAX


def _round_in_torch(
    inputs: torch.Tensor, scheme: InputQuantization, static_scale: float | None
) -> torch.Tensor:
    width = inputs.shape[-1]
    size = {"tensor": inputs.numel(), "token": width, "group": scheme.group_size}
    padding = -width % scheme.group_size if scheme.granularity == "group" else 0
    values = nn.functional.pad(inputs.float(), (0, padding)).reshape(-1, size[scheme.granularity])
    zero = values.new_full((), scheme.static_zero() if scheme.static_zero else 0)
    if scheme.is_symmetric or static_scale is not None:
        scale = _scales(values.abs().amax(dim=-1, keepdim=True), scheme, static_scale)
    else:
        low, high = values.aminmax(dim=-1, keepdim=True)
        scale = (high.clamp(min=0) - low.clamp(max=0)) / (2 * scheme.limit)
        zero = (_INT8.min - low.clamp(max=0) / torch.where(scale == 0, 1, scale)).round()
    quotients = values / torch.where(scale == 0, 1, scale)
    if scheme.codes == "int8":
        codes = quotients.round_().clamp_(_INT8.min - zero, _INT8.max - zero)
    elif scheme.codes == "e4m3":
        codes = _nearest_e4m3(quotients, _largest_code(scheme))
    else:
        codes = _nearest_e2m1(quotients)
    return (codes * scale).reshape(*inputs.shape[:-1], -1)[..., :width].to(inputs.dtype)


def _scales(amax: torch.Tensor, scheme: InputQuantization, static: float | None) -> torch.Tensor:
    if scheme.codes == "mxfp4":
        mantissa, exponent = torch.frexp(amax)
        return _power_of_two(exponent - 3 + (mantissa >= 0.875), amax)
    if static is not None and scheme.codes == "nvfp4":
        return _nearest_e4m3(amax / E2M1_MAX / static, E4M3_MAX) * static
    if static is not None:
        return torch.full_like(amax, static)
    if scheme.scale_dtype == "e8m0":
        mantissa, exponent = torch.frexp((amax / scheme.limit).clamp(min=2.0**-126))
        return _power_of_two(exponent - (mantissa == 0.5).int(), amax)
    return (amax / scheme.limit).to(getattr(torch, scheme.scale_dtype)).float()


def _power_of_two(exponent: torch.Tensor, amax: torch.Tensor) -> torch.Tensor:
    """NaN and infinity stay, so that no clamp hides them."""
    return torch.where(amax.isfinite(), torch.exp2(exponent.clamp(min=-126).float()), amax)


def _nearest_e4m3(values: torch.Tensor, limit: float) -> torch.Tensor:
    return values.clamp(-limit, limit).to(torch.float8_e4m3fn).float()


def _nearest_e2m1(values: torch.Tensor) -> torch.Tensor:
    clamped = values.clamp(-E2M1_MAX, E2M1_MAX)
    step = torch.where(clamped.abs() < 2, 0.5, torch.where(clamped.abs() < 4, 1.0, 2.0))
    return (clamped / step).round() * step


class QdqLinear(nn.Linear):
    """Takes the place of `linear`, whose weight is the dequantized one, and rounds its input."""

    def __init__(self, linear: nn.Linear, inputs: InputQuantization) -> None:
        super().__init__(linear.in_features, linear.out_features, bias=False, device="meta")
        self.weight, self.bias = linear.weight, linear.bias
        self.inputs = inputs
        self.static_scale = inputs.static_scale() if inputs.static_scale else None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(round_inputs(input, self.inputs, self.static_scale))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, inputs={self.inputs}, static_scale={self.static_scale}"
