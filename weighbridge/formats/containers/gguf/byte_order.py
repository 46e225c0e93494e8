"""Reads big-endian files, and refuses data that is not in its header's byte order."""

import numpy as np

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.views import View
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.formats.containers.gguf.header import Header, TensorInfo
from weighbridge.formats.containers.gguf.types import GgmlType
from weighbridge.storage.parallel import Pool
from weighbridge_kernels.dtypes import F16, FLOATS, Array, DType

_SAMPLE_BLOCKS = 2048
_FEWEST_DISTINCT = 16


class ByteSwapped(View):
    """This view reads rows of big-endian blocks as little-endian ones."""

    def __init__(self, blocks: Tensor, kind: GgmlType) -> None:
        super().__init__(blocks, blocks.shape)
        if kind.wide_fields is None:
            raise CheckpointError(
                ErrorCode.UNSUPPORTED_DTYPE,
                f"{blocks.name} is big-endian {kind.name}, a form that llama.cpp does not define; "
                "use the little-endian file",
            )
        self._kind = kind

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        stored = self.whole.read(start, stop).reshape(-1, self._kind.block_bytes)
        swapped = stored.copy()
        for offset, size in self._kind.wide_fields or ():
            field = slice(offset, offset + size)
            swapped[:, field] = stored[:, field][:, ::-1]
        return swapped.reshape(stop - start, self.cols)


def check_byte_order(headers: list[Header]) -> None:
    """llama.cpp's `--bigendian` swaps some types only, so the largest matrix of each is sampled."""
    matrices = [(h, info) for h in headers for info in h.tensors if len(info.shape) > 1]
    matrices.sort(key=lambda matrix: matrix[1].size or 0)
    largest = {(header.big_endian, info.type_id): (header, info) for header, info in matrices}
    with Pool(headers[0].file.remote) as pool:
        list(pool.map(lambda matrix: _check_sample(*matrix), largest.values()))


def _check_sample(header: Header, info: TensorInfo) -> None:
    kind = info.type
    if kind is None or not kind.wide_fields:
        return
    dtype = F16 if kind.plain_dtype is None else kind.plain_dtype
    blocks = (info.size or 0) // kind.block_bytes
    count = min(blocks, _SAMPLE_BLOCKS)
    if dtype not in FLOATS or not count:
        return
    start = header.data_start + info.offset + (blocks - count) // 2 * kind.block_bytes
    sample = np.frombuffer(header.file.read(start, start + count * kind.block_bytes), np.uint8)
    offset, size = kind.wide_fields[0]
    little = sample.reshape(count, -1)[:, offset : offset + size]
    big = little[:, ::-1]
    if len(set(map(bytes, little))) < _FEWEST_DISTINCT:
        return
    shares = {"little": _plausible_share(little, dtype), "big": _plausible_share(big, dtype)}
    claimed, actual = ("big", "little") if header.big_endian else ("little", "big")
    if shares[claimed] < 0.9 and shares[actual] > 0.98:
        raise CheckpointError(
            ErrorCode.WRONG_BYTE_ORDER,
            f"{header.file.uri} declares the {claimed}-endian byte order, but {info.name} holds "
            f"{actual}-endian {kind.name}; convert the model again without `--bigendian`, and "
            "swap the result with gguf-convert-endian if you need to",
        )


def _plausible_share(numbers: Array, dtype: DType) -> float:
    """Returns the share that could be weights or scales. Swapped bytes give random exponents."""
    with np.errstate(invalid="ignore"):
        sizes = np.abs(np.ascontiguousarray(numbers).view(dtype).astype(np.float64))
    return float(((sizes == 0) | ((sizes > 2.0**-40) & (sizes < 32))).mean())
