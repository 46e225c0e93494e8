"""Gives swizzling, shapes and a tensor type to those who call NVFP4's kernels themselves.

Throughout, `rows` and `cols` are those of the unquantized matrix, and `sf` its scale factors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import nn

from weighbridge.torch.arrays import to_numpy, to_torch
from weighbridge.writing.stored import largest
from weighbridge_kernels import fp4, swizzle
from weighbridge_kernels.dtypes import F32


def compute_swizzled_sf_shape(rows: int, sf_cols: int) -> tuple[int, int]:
    """Returns the shape of a matrix of scales that is padded to whole tiles of 128 x 4."""
    return swizzle.padded_shape(rows, sf_cols)


def get_fp4_shape(
    input_shape: Sequence[int], sf_vec_size: int = 16, is_swizzled_layout: bool = True
) -> tuple[list[int], int]:
    """Returns the shape of the packed codes, and the number of scale bytes."""
    *leading, cols = input_shape
    if sf_vec_size < 1 or cols % sf_vec_size or cols % 2:
        raise ValueError(f"the last axis must be even and a multiple of {sf_vec_size}, not {cols}")
    grid = math.prod(leading), cols // sf_vec_size
    grid = swizzle.padded_shape(*grid) if is_swizzled_layout else grid
    return [*leading, cols // 2], math.prod(grid)


def fp4_scale_infer_shape(input_shapes: Sequence[Sequence[int]]) -> int:
    """Returns the number of swizzled NVFP4 scale bytes for the first of an operation's inputs."""
    return get_fp4_shape(input_shapes[0])[1]


def _matrices(sf: torch.Tensor, rows: int, cols: int, size: int, padded: bool) -> torch.Tensor:
    """Returns `sf` as bytes [matrices, rows, scales a row]."""
    if min(rows, cols, size) < 1 or sf.element_size() != 1:
        raise ValueError(
            f"expected one-byte scales and positive sizes, found {sf.dtype} and {rows, cols, size}"
        )
    grid = rows, -(-cols // size)
    grid = swizzle.padded_shape(*grid) if padded else grid
    if sf.numel() % (grid[0] * grid[1]):
        raise ValueError(f"sf has {sf.numel()} scales, which is no whole number of {grid} matrices")
    return sf.view(torch.uint8).reshape(sf.numel() // (grid[0] * grid[1]), *grid)


def _swizzle(sf: torch.Tensor, rows: int, cols: int, scaling_vector_size: int = 16) -> torch.Tensor:
    """Pads each of any number of matrices with zeros, and tiles it. The result is flat."""
    linear = _matrices(sf, rows, cols, scaling_vector_size, padded=False)
    padded_rows, padded_cols = swizzle.padded_shape(rows, linear.shape[2])
    padded = nn.functional.pad(linear, (0, padded_cols - linear.shape[2], 0, padded_rows - rows))
    return swizzle.tile(padded.flatten(0, 1)).flatten().view(sf.dtype)


def _unswizzle(
    sf: torch.Tensor, rows: int, cols: int, scaling_vector_size: int = 16
) -> torch.Tensor:
    """Undoes `swizzle_sf`, and returns [matrices * rows, scales a row], without the padding."""
    tiled = _matrices(sf, rows, cols, scaling_vector_size, padded=True)
    padded = swizzle.untile(tiled.flatten(0, 1)).reshape(tiled.shape)
    cropped = padded[:, :rows, : -(-cols // scaling_vector_size)]
    return cropped.flatten(0, 1).clone(memory_format=torch.contiguous_format).view(sf.dtype)


def _reswizzle(
    sf: torch.Tensor, rows: int, cols: int, scaling_vector_size: int = 16
) -> torch.Tensor:
    """Takes parts of `rows` rows that were swizzled one by one, and swizzles their stack."""
    linear = _unswizzle(sf, rows, cols, scaling_vector_size)
    return _swizzle(linear, linear.shape[0] or rows, cols, scaling_vector_size)


swizzle_sf = torch.library.custom_op("weighbridge::swizzle_sf", _swizzle, mutates_args=())
unswizzle_sf = torch.library.custom_op("weighbridge::unswizzle_sf", _unswizzle, mutates_args=())
reswizzle_sf = torch.library.custom_op("weighbridge::reswizzle_sf", _reswizzle, mutates_args=())
# The bodies read no data, so each is its own fake kernel, and the two cannot disagree.
swizzle_sf.register_fake(_swizzle)
unswizzle_sf.register_fake(_unswizzle)
reswizzle_sf.register_fake(_reswizzle)


@dataclass(frozen=True, eq=False)
class Fp4QuantizedTensor:
    """An NVFP4 value is its code, times its block's scale, times `global_scale`."""

    fp4_tensor: torch.Tensor
    """The codes are uint8 [..., cols / 2], with the even column in the low nibble."""

    scaling_factor: torch.Tensor
    """The E4M3 scales are flat if swizzled, else [rows, cols / 16]. Leading axes count as rows."""

    is_sf_swizzled: bool = True
    global_scale: float = 1.0

    @property
    def shape(self) -> torch.Size:
        """Returns the shape of the packed codes."""
        return self.fp4_tensor.shape

    @classmethod
    def quantize(
        cls, values: torch.Tensor, *, swizzled: bool = True, scale_search: bool = True
    ) -> Self:
        """Computes on the CPU. The result lies on the device of `values`."""
        packed_shape, _ = get_fp4_shape(values.shape)
        matrix = to_numpy(values.cpu()).reshape(-1, values.shape[-1])
        if not math.isfinite(amax := largest(matrix)):
            raise ValueError("values: NaN and infinity have no FP4 code")
        global_scale = fp4.global_scale_for(amax)
        codes, scales = fp4.quantize_nvfp4(matrix, global_scale, scale_search)
        scales = swizzle.swizzle(scales).reshape(-1) if swizzled else scales
        packed = to_torch(codes).reshape(packed_shape).to(values.device)
        return cls(packed, to_torch(scales).to(values.device), swizzled, global_scale)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        codes = to_numpy(self.fp4_tensor.cpu()).reshape(-1, self.shape[-1])
        rows, cols = len(codes), 2 * self.shape[-1]
        scales = self.scaling_factor.cpu()
        linear = to_numpy(_unswizzle(scales, rows, cols) if self.is_sf_swizzled else scales)
        factors = fp4.nvfp4_factors(self.global_scale)
        values = fp4.dequantize(codes, linear.reshape(rows, -1), factors, fp4.NVFP4_BLOCK, F32)
        return to_torch(values).reshape(*self.shape[:-1], cols).to(self.fp4_tensor.device, dtype)
