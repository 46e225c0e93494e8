"""Reads packed weights as floats, and checks on the way whatever else the AMX kernels rely on."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from weighbridge.encoding import Encoding, InputQuantization, Limits, Tolerance
from weighbridge.errors import CheckpointError
from weighbridge.formats.amx.packing import Shape, scale_slot
from weighbridge.formats.fp8.quantizer import BLOCK
from weighbridge.formats.fp8.tensor import Fp8Tensor, fp8_encoding
from weighbridge.tensor import Tensor, plain_encoding
from weighbridge.tensor_views import View, matrices_of
from weighbridge_kernels import amx, floats, int8
from weighbridge_kernels.dtypes import BF16, E4M3, F16, F32, I8, Array, DType

METADATA_KEY = "weighbridge_amx"
"""Nothing in a packed tensor shows that it is packed, so each file's header says so."""

# The worst of SmolLM2's matrices has 38.6 dB, and its worst row 23.8. A row's one outlier sets
# its step, which can leave a healthy row of 14336 weights at 11 dB; a lost row scores 0.
# SGLang rounds an int8 layer's inputs to int8, and leaves those of an FP8 layer as they are.
INT8_ENCODING = Encoding(
    "int8-channel",
    Tolerance(min_sqnr_db=Limits(30, 26), min_row_sqnr_db=Limits(18, 8)),
    inputs=InputQuantization("token", int8.INT8_MAX, codes="int8"),
)
_FP8_ENCODING = fp8_encoding("block", None)


def file_metadata(record: Mapping[str, Any]) -> dict[str, str]:
    return {"format": "pt", METADATA_KEY: json.dumps(record, separators=(",", ":"))}


def damaged(where: str, problem: str) -> CheckpointError:
    return CheckpointError(
        "inconsistent_checkpoint", f"{where}: {problem}; pack it again from the original model"
    )


class Unpacked(View):
    """One packed matrix, in its stored dtype."""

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
    """Values of the model's dtype that are stored as float32."""

    def __init__(self, widened: Tensor, dtype: DType) -> None:
        super().__init__(widened, widened.shape, dtype)
        self.encoding = plain_encoding(dtype)

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        stored = self.whole.read(start, stop)
        values = floats.cast(stored, self.dtype)
        if floats.cast(values, F32).tobytes() != stored.tobytes():
            raise damaged(self.name, f"it holds values that are no {self.dtype}")
        return values


class Int8Tensor(View):
    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        super().__init__(codes, codes.shape, F32)
        self.encoding = INT8_ENCODING
        self.scales = scales

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        return int8.dequantize(self.whole.read(start, stop), self.scales.read(start, stop), dtype)


class StoredWeights:
    """Stored tensors that are taken one by one, each in the shape and dtype that it must have."""

    def __init__(self, where: str, tensors: Mapping[str, Tensor]) -> None:
        self.where = where
        self.left = dict(tensors)

    def find(self, name: str) -> Tensor:
        if name not in self.left:
            raise damaged(self.where, f"{name} is missing")
        return self.left[name]

    def take(self, name: str, dtype: DType, shape: Shape) -> Tensor:
        tensor = self.find(name)
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            found = f"{tensor.dtype} {tensor.shape}"
            raise damaged(self.where, f"{name} is {found}, and should be {dtype} {shape}")
        return self.left.pop(name)

    def take_packed(self, name: str, dtype: DType, shape: Shape) -> list[Tensor]:
        """A weight of `shape` that was packed from `dtype`, as a matrix for each expert."""
        try:
            if dtype not in (BF16, F16, E4M3, I8) or 0 in shape:
                raise ValueError(f"{dtype} {shape} is no packed weight")
            packed_shape, packed_dtype = amx.packed_form(shape, dtype)
        except ValueError as error:
            raise damaged(self.where, f"{name}: {error}") from None
        packed = self.take(name, packed_dtype, packed_shape)
        matrices: list[Tensor] = [Unpacked(matrix) for matrix in matrices_of(packed)]
        if dtype in (BF16, F16):
            return [Narrowed(matrices[0], dtype)] if packed_dtype == F32 else matrices
        pairs = zip(matrices, matrices_of(self.take(*scale_slot(name, shape, dtype))), strict=True)
        if dtype == E4M3:
            return [Fp8Tensor(codes, scales, BLOCK, _FP8_ENCODING) for codes, scales in pairs]
        return [Int8Tensor(codes, scales) for codes, scales in pairs]
