"""Checks a kernel's tensors and starts it. Triton itself would read and write out of bounds."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
import torch
import triton
import triton.language as tl

Value: TypeAlias = tl.tensor
"""Inside a kernel: a pointer, a scalar, a tile or a tuple of them. Triton evaluates annotations."""

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
E4M3 = torch.float8_e4m3fn

# Kernels convert these by their bits: sm_80 has no E4M3, and the interpreter rounds both wrongly.
_CARRIERS = {torch.bfloat16: torch.int16, E4M3: torch.uint8, torch.float8_e8m0fnu: torch.uint8}
# The interpreter keeps its state in globals. On a GPU, a launch only joins a stream's queue.
_LAUNCHING = threading.Lock()

jit = cast(Callable[[Callable[..., Any]], Any], triton.jit)


def require(
    name: str,
    tensor: torch.Tensor,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int] | None = None,
) -> tuple[int, int]:
    """Gives the rows and columns of a matrix, or raises as the CPU's kernels do."""
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name}: expected one of {list(dtypes)}, found {tensor.dtype}")
    if not tensor.is_contiguous():
        raise TypeError(f"{name}: expected a contiguous tensor, found strides {tensor.stride()}")
    if tensor.ndim != 2 or (shape is not None and tuple(shape) != tensor.shape):
        expected = "2 dimensions" if shape is None else f"shape {tuple(shape)}"
        raise ValueError(f"{name}: expected {expected}, found shape {tuple(tensor.shape)}")
    return tensor.shape[0], tensor.shape[1]


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """On the current stream of the first argument's device."""
    if not programs:
        return
    carried = [
        value.view(_CARRIERS.get(value.dtype, value.dtype)) if torch.is_tensor(value) else value
        for value in arguments
    ]
    with _LAUNCHING, torch.cuda.device_of(carried[0]), np.errstate(all="ignore"):
        # A fused multiply-add rounds once where the CPU rounds twice.
        kernel[(programs,)](*carried, enable_fp_fusion=False, **constants)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two_for(count: int) -> int:
    """The least that holds `count`. Each side of a tile must be one."""
    return 1 << max(count - 1, 0).bit_length()
