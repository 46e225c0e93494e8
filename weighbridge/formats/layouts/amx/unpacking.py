"""Reads packed weights as floats, and checks on the way whatever else the AMX kernels rely on."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.checkpoint import FormatRules
from weighbridge.checkpoint.tensor import plain_encoding
from weighbridge.checkpoint.views import RowRange, View, matrices_of
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.formats.layouts.amx.packing import Shape, scales_of
from weighbridge.formats.layouts.unclaimed import Unclaimed
from weighbridge.formats.schemes.fp8 import BLOCK, Fp8
from weighbridge.formats.schemes.int8 import Int8Tensor
from weighbridge_kernels import amx, floats
from weighbridge_kernels.dtypes import BF16, E4M3, F16, F32, I8, Array, DType

METADATA_KEY = "weighbridge_amx"
"""Nothing in a packed tensor shows that it is packed, so each file's header says so."""

SGLANG_FORMAT, TENSORS_FORMAT = "amx-sglang", "amx-tensors"
RULES = FormatRules("none")


def file_metadata(record: Mapping[str, Any]) -> dict[str, str]:
    return {"format": "pt", METADATA_KEY: json.dumps(record, separators=(",", ":"))}


def damaged(where: str, problem: str) -> CheckpointError:
    return CheckpointError(
        ErrorCode.INCONSISTENT_CHECKPOINT,
        f"{where}: {problem}; pack it again from the original model",
    )


class _Unpacked(View):
    """This view unpacks one matrix, and keeps its stored dtype."""

    def __init__(self, packed: Tensor) -> None:
        super().__init__(packed, amx.unpacked_shape(packed.shape, packed.dtype))

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        if start == stop:
            return np.empty((0, self.cols), self.dtype)
        if self.dtype == F32:
            return amx.unpack(self.whole.read())[start:stop]
        first = start - start % amx.BLOCK_ROWS
        last = min(stop + -stop % amx.BLOCK_ROWS, self.rows)
        try:
            rows = amx.unpack(self.whole.read(first, last))
        except ValueError:
            raise damaged(self.name, "an int8 row's compensation is not its sum") from None
        return rows[start - first : stop - first]


class Narrowed(View):
    """This view gives the model's dtype back to values that were widened to float32."""

    def __init__(self, widened: Tensor, dtype: DType) -> None:
        super().__init__(widened, widened.shape, dtype)
        self.encoding = plain_encoding(dtype)

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        stored = self.whole.read(start, stop)
        values = floats.cast(stored, self.dtype)
        if floats.cast(values, F32).tobytes() != stored.tobytes():
            raise damaged(self.name, f"it holds values that are no {self.dtype}")
        return values


class StoredWeights(Unclaimed):
    def __init__(self, where: str, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(tensors, lambda name: damaged(where, f"{name} is missing"))
        self.where = where

    def take_as(self, name: str, dtype: DType, shape: Shape) -> Tensor:
        tensor = self.take(name)
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            found = f"{tensor.dtype} {tensor.shape}"
            raise damaged(self.where, f"{name} is {found}, and should be {dtype} {shape}")
        return tensor

    def take_packed(self, name: str, dtype: DType, shape: Shape) -> list[Tensor]:
        """Takes a weight that was packed from `dtype`, and returns a matrix for each expert."""
        try:
            if dtype not in (BF16, F16, E4M3, I8) or 0 in shape:
                raise ValueError(f"{dtype} {shape} is no packed weight")
            packed_shape, packed_dtype = amx.packed_form(shape, dtype)
        except ValueError as error:
            raise damaged(self.where, f"{name}: {error}") from None
        packed = self.take_as(name, packed_dtype, packed_shape)
        matrices: list[Tensor] = [_Unpacked(matrix) for matrix in matrices_of(packed)]
        if dtype in (BF16, F16):
            return [Narrowed(matrices[0], dtype)] if packed_dtype == F32 else matrices
        scales_name, scales_shape = scales_of(name, shape, dtype)
        scales = matrices_of(self.take_as(scales_name, F32, scales_shape))
        pairs = zip(matrices, scales, strict=True)
        if dtype == E4M3:
            # SGLang rounds an int8 layer's inputs, and leaves those of an FP8 layer as they are.
            return [Fp8(BLOCK).decode(name, {"codes": c, "scales": s}, None) for c, s in pairs]
        return [Int8Tensor(*pair) for pair in pairs]


def in_blocks(tensor: Tensor) -> Tensor:
    """Returns the tensor, with bands that cut no block of packed rows."""
    return RowRange(tensor.name, tensor.shape, tensor, row_block=amx.BLOCK_ROWS)
