"""Defines `torch.ops.weighbridge.amx_pack` and `amx_unpack`, and packs a live module."""

import warnings
from collections.abc import Sequence

import torch
from torch import nn

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.torch.arrays import numpy_dtype, to_numpy, to_torch
from weighbridge_kernels import amx


@torch.library.custom_op("weighbridge::amx_pack", mutates_args=(), device_types="cpu")
def amx_pack(weight: torch.Tensor, scales: bool = False) -> torch.Tensor:
    """Packs as SGLang's `convert_weight_packed` does, or with `scales`, `convert_scale_packed`."""
    return to_torch((amx.pack_scales if scales else amx.pack)(to_numpy(weight)))


@torch.library.custom_op("weighbridge::amx_unpack", mutates_args=(), device_types="cpu")
def amx_unpack(packed: torch.Tensor, scales: bool = False) -> torch.Tensor:
    return to_torch((amx.unpack_scales if scales else amx.unpack)(to_numpy(packed)))


def _fake_scales(scales: torch.Tensor) -> torch.Tensor:
    amx.check_scales(tuple(scales.shape), numpy_dtype(scales))
    return scales.new_empty(scales.shape)


@amx_pack.register_fake
def _fake_pack(weight: torch.Tensor, scales: bool = False) -> torch.Tensor:
    if scales:
        return _fake_scales(weight)
    shape, dtype = amx.packed_form(tuple(weight.shape), numpy_dtype(weight))
    return weight.new_empty(shape, dtype=getattr(torch, dtype.name))


@amx_unpack.register_fake
def _fake_unpack(packed: torch.Tensor, scales: bool = False) -> torch.Tensor:
    if scales:
        return _fake_scales(packed)
    return packed.new_empty(amx.unpacked_shape(tuple(packed.shape), numpy_dtype(packed)))


def amx_pack_module(
    module: nn.Module,
    weight_names: Sequence[str] = ("weight",),
    transpose_dims: Sequence[tuple[int, int] | None] | None = None,
) -> bool:
    """Packs all of the named weights in place, or warns and packs none, and tells which.

    `module.use_intel_amx_backend` tells the same. The module's own `forward` must heed it.
    """
    kind = type(module).__name__
    if getattr(module, "use_intel_amx_backend", False):
        raise RequestError(
            ErrorCode.ALREADY_PACKED, f"this {kind} is already packed; pack a module once"
        )
    weights = _oriented_weights(module, weight_names, transpose_dims)
    for name, weight in weights.items():
        if obstacle := _obstacle(name, weight):
            warnings.warn(f"{kind} is not packed: {obstacle}", stacklevel=2)
            vars(module)["use_intel_amx_backend"] = False
            return False
    packed = {}
    for name, weight in weights.items():
        if weight.dtype == torch.float32:
            warnings.warn(f"{kind}.{name} is cast to bfloat16: AMX has no float32", stacklevel=2)
        packed[name] = amx_pack(weight.bfloat16() if weight.dtype == torch.float32 else weight)
    if isinstance(bias := getattr(module, "bias", None), torch.Tensor):
        packed["bias"] = bias.detach().float()
    for name, values in packed.items():
        parameter = nn.Parameter(values, requires_grad=False)
        vars(parameter).update(vars(getattr(module, name)))
        setattr(module, name, parameter)
    vars(module)["use_intel_amx_backend"] = True
    return True


def _oriented_weights(
    module: nn.Module, names: Sequence[str], transpose_dims: Sequence[tuple[int, int] | None] | None
) -> dict[str, torch.Tensor]:
    names = [names] if isinstance(names, str) else names
    if not names or (transpose_dims and len(transpose_dims) != len(names)):
        raise RequestError(
            ErrorCode.INVALID_REQUEST,
            "give one or more `weight_names`, and as many `transpose_dims` or none",
        )
    weights = {}
    for name, dims in zip(names, transpose_dims or [None] * len(names), strict=True):
        weight = getattr(module, name, None)
        if not isinstance(weight, torch.Tensor):
            raise RequestError(
                ErrorCode.INVALID_REQUEST,
                f"weight_names: {type(module).__name__} has no tensor {name!r}",
            )
        weights[name] = weight.detach().transpose(*dims) if dims else weight.detach()
    if len({weight.device for weight in weights.values()}) > 1:
        raise RequestError(
            ErrorCode.INVALID_REQUEST,
            f"{', '.join(names)} lie on several devices; move them to the CPU",
        )
    return weights


def _obstacle(name: str, weight: torch.Tensor) -> str | None:
    if weight.device.type != "cpu":
        return f"{name} is on {weight.device}, not on the CPU"
    if weight.dtype != torch.float32 and numpy_dtype(weight) not in amx.WEIGHT_DTYPES:
        return f"{name} is {weight.dtype}"
    reason = amx.obstacle(tuple(weight.shape), numpy_dtype(weight))
    return reason and f"in {name}, {reason}"
