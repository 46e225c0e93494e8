"""Hands a model's matrix products on the CPU to the native kernels.

torch's own choice, MKL, is half as fast on AMD's processors, and would need float32 weights.
"""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from weighbridge.checkpoint import Band, Tensor
from weighbridge.storage.parallel import Pool
from weighbridge.torch.arrays import is_native
from weighbridge_kernels import products
from weighbridge_kernels.dtypes import F32
from weighbridge_kernels.products import STRIP_ROWS, Packed


def load_packed(weight: Tensor, pool: Pool) -> Packed:
    """Decodes the weight in parallel. Each band is packed while it is still in the cache."""
    scaled = weight.scaled_rows(0, 1)
    packed = Packed.empty(weight.rows, weight.cols, scaled[0].dtype if scaled else weight.dtype)

    def fill(band: Band) -> None:
        packed.fill(band[0], *weight.scaled_rows(*band) or [weight.read(*band)])

    list(pool.map(fill, weight.bands(STRIP_ROWS)))
    return packed


def pack(weight: torch.Tensor) -> Packed:
    packed = Packed.empty(weight.shape[0], weight.shape[1], F32)
    packed.fill(0, weight.contiguous().numpy())
    return packed


def multiply(
    inputs: torch.Tensor, weight: Packed | torch.Tensor, may_be_rough: bool = False
) -> torch.Tensor:
    if isinstance(weight, torch.Tensor):
        return functional.linear(inputs, weight)
    *batch, cols = inputs.shape
    matrix = inputs.contiguous().numpy().reshape(-1, cols)
    # glibc seldom reuses what torch's own allocator frees, and fresh pages are slow.
    outputs = products.aligned_empty((len(matrix), weight.rows), F32)
    products.multiply(matrix, weight, outputs, torch.get_num_threads(), may_be_rough)
    return torch.from_numpy(outputs.reshape(*batch, weight.rows))


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Returns `left @ right`."""
    sums = left.new_zeros((len(left), right.shape[1]))
    add_outer_products(sums, left.T, right)
    return sums


def add_outer_products(
    sums: torch.Tensor, left: torch.Tensor, right: torch.Tensor, may_be_rough: bool = False
) -> None:
    """Adds `left.T @ right`. If the two are one, only the lower half of the sums is of use."""
    if not is_native(left):
        sums.addmm_(left.T, right)
        return
    first, second = left.contiguous().numpy(), right.contiguous().numpy()
    products.add_outer_products(
        first, second, sums.numpy(), left is right, torch.get_num_threads(), may_be_rough
    )


class NativeAttention(TorchFunctionMode):
    """Takes over plain causal attention, of which torch would compute the masked half too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention:
            attended = _attend(*args, **kwargs or {})
            if attended is not None:
                return attended
        return func(*args, **kwargs or {})


def _attend(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    **others: Any,
) -> torch.Tensor | None:
    """Returns None where the kernel does not apply."""
    parts = query, key, value
    if others or attn_mask is not None or dropout_p or not is_causal:
        return None
    if not all(is_native(part) and part.ndim == 4 and part.stride(-1) == 1 for part in parts):
        return None
    batch, heads, tokens, width = query.shape
    shared = key.shape[1] if enable_gqa and heads % key.shape[1] == 0 else heads
    if key.shape != (batch, shared, tokens, width) or value.shape[:3] != key.shape[:3]:
        return None
    # The caller puts the heads side by side next, which then needs no copy.
    outputs = torch.empty((batch, tokens, heads, value.shape[3])).transpose(1, 2)
    scale, threads = width**-0.5 if scale is None else scale, torch.get_num_threads()
    products.attend(query.numpy(), key.numpy(), value.numpy(), scale, outputs.numpy(), threads)
    return outputs
