"""ggml stores a tensor as rows of blocks, so whatever moves whole rows keeps it packed."""

from collections.abc import Callable, Sequence

import numpy as np

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.tensor import PlainTensor
from weighbridge.checkpoint.views import Concatenated, Reshaped, stacked
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.formats.containers.gguf.byte_order import ByteSwapped
from weighbridge.formats.containers.gguf.header import Header, TensorInfo
from weighbridge.formats.containers.gguf.types import GgmlType
from weighbridge.formats.schemes.ggml_gates import encoding_of
from weighbridge_kernels import ggml
from weighbridge_kernels.dtypes import F32, U8, Array, DType

Shape = tuple[int, ...]


class GgmlTensor(Tensor):
    """`blocks` holds the little-endian bytes of its rows, in any shape."""

    def __init__(self, name: str, shape: Shape, kind: GgmlType, blocks: Tensor) -> None:
        dtype = F32 if kind.plain_dtype is None else kind.plain_dtype
        super().__init__(name, shape, dtype, encoding_of(kind), blocks.stored_bytes, blocks.remote)
        self.type = kind
        wanted = (*shape[:-1], kind.size_of(self.cols))
        self.blocks = blocks if blocks.shape == wanted else Reshaped(name, wanted, blocks)

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        return self.decode(start, stop, dtype)

    def decode(self, start: int, stop: int, dtype: DType, row_scales: Array | None = None) -> Array:
        blocks = self.blocks.read(start, stop)
        if self.type.plain_dtype is None:
            return ggml.dequantize(blocks, self.type.name, dtype, row_scales)
        values = blocks.view(self.dtype)
        return values if row_scales is None else values.astype(F32) * row_scales


class ScaledWeight(Tensor):
    """This weight has a sibling tensor of scales: one, or one for each expert."""

    def __init__(self, weight: GgmlTensor, scales: Tensor) -> None:
        size = weight.stored_bytes + scales.stored_bytes
        super().__init__(weight.name, weight.shape, F32, weight.encoding, size, weight.remote)
        self._weight = weight
        self._scales = scales

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        scales = self._scales.read(dtype=F32).reshape(-1, 1)
        experts = np.arange(start, stop) // (self.rows // len(scales))
        return self._weight.decode(start, stop, dtype, scales[experts])


def stored_tensor(header: Header, info: TensorInfo) -> GgmlTensor:
    kind = info.type
    if kind is None or not kind.is_weight_type:
        raise CheckpointError(
            ErrorCode.UNSUPPORTED_DTYPE,
            f"{header.file.uri}: {info.name} has the ggml type "
            f"{kind.name if kind else info.type_id}, which is no known type of weight; use another "
            "quantization of the model",
        )
    shape = (*info.shape[:-1], kind.size_of(info.shape[-1] if info.shape else 1))
    start = header.data_start + info.offset
    blocks: Tensor = PlainTensor(info.name, shape, U8, header.file, start)
    if header.big_endian:
        blocks = ByteSwapped(blocks, kind)
    return GgmlTensor(info.name, info.shape, kind, blocks)


def reshape(tensor: Tensor, shape: Shape, name: str | None = None) -> Tensor:
    name = name or tensor.name
    if isinstance(tensor, GgmlTensor) and (shape or (1,))[-1] % tensor.type.block_elements == 0:
        return GgmlTensor(name, shape, tensor.type, tensor.blocks)
    return Reshaped(name, shape, tensor)


def stack_matrices(name: str, matrices: Sequence[Tensor]) -> Tensor:
    shape = (len(matrices), *matrices[0].shape)
    packed = [matrix for matrix in matrices if isinstance(matrix, GgmlTensor)]
    if len(packed) == len(matrices) and len({matrix.type for matrix in packed}) == 1:
        blocks = Concatenated(name, [matrix.blocks for matrix in packed])
        return GgmlTensor(name, shape, packed[0].type, blocks)
    return stacked(name, shape, matrices)


def move_rows(tensor: Tensor, shape: Shape, view: Callable[[Tensor], Tensor]) -> Tensor:
    """`view` picks the rows of a matrix. The rows of a vector, such as a bias, are its elements."""
    if len(tensor.shape) == 1:
        return reshape(move_rows(reshape(tensor, (tensor.cols, 1)), (*shape, 1), view), shape)
    if isinstance(tensor, GgmlTensor):
        return GgmlTensor(tensor.name, shape, tensor.type, view(tensor.blocks))
    return Reshaped(tensor.name, shape, view(tensor))
