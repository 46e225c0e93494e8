"""Reads and writes a safetensors header: 8 bytes of length, then JSON that places each tensor."""

import json
import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeGuard

import ml_dtypes
import numpy as np

from weighbridge.checkpoint.json_files import MAX_DOCUMENT_BYTES, refuse_lfs_pointer
from weighbridge.checkpoint.tensor import PlainTensor, shared_shape
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.storage.files import File, MemoryFile
from weighbridge_kernels.dtypes import DType

DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(np.bool_),
    **{f"U{8 * size}": np.dtype(f"u{size}") for size in (1, 2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_FIRST_READ_BYTES = 1 << 17
_MAX_AXES = 32


def _damaged(file: File, problem: str) -> CheckpointError:
    return CheckpointError(
        ErrorCode.INVALID_HEADER, f"{file.uri} is damaged: {problem}; save or download it again"
    )


def truncated(file: File, needed: int) -> CheckpointError:
    return CheckpointError(
        ErrorCode.TRUNCATED_FILE,
        f"{file.uri} is cut short: it has {file.size} bytes of {needed}; download it again",
    )


def read_header(file: File) -> tuple[list[PlainTensor], dict[str, Any]]:
    """Checks the whole header. Returns the tensors in their bytes' order, and the metadata."""
    if file.size < 8:
        raise truncated(file, 8)
    beginning = file.read(0, min(file.size, _FIRST_READ_BYTES))
    refuse_lfs_pointer(file, beginning)
    data_start = 8 + int.from_bytes(beginning[:8], "little")
    if data_start > MAX_DOCUMENT_BYTES:
        raise _damaged(
            file, "it does not start as a safetensors file does, with a header of at most 100 MB"
        )
    if data_start > file.size:
        raise truncated(file, data_start)
    head = MemoryFile(file.name, beginning) if data_start <= len(beginning) else file
    try:
        header = json.loads(head.read(8, data_start).decode(), object_pairs_hook=_parse_object)
    except (ValueError, RecursionError) as error:
        raise _damaged(file, f"its header cannot be parsed ({error})") from None
    if not isinstance(header, dict):
        raise _damaged(file, "its header is not a JSON object")
    metadata = header.pop("__metadata__", None)
    tensors = [_tensor(file, name, header.pop(name), data_start) for name in list(header)]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.stored_bytes))
    _check_contiguous(file, tensors, data_start)
    return tensors, metadata if isinstance(metadata, dict) else {}


class _Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int


def _parse_object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | _Entry:
    """Returns a tensor's entry in a fraction of a dict's memory, and any other object as it is."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        key.encode()  # a lone surrogate is valid JSON, but no name
        if key in fields:
            raise ValueError(f"{key!r} appears twice")
        fields[key] = value
    dtype, shape, span = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
    if type(dtype) is str and are_sizes(shape) and are_sizes(span) and len(span) == 2:
        return _Entry(sys.intern(dtype), shared_shape(tuple(shape)), span[0], span[1] - span[0])
    return fields


def are_sizes(values: Any) -> TypeGuard[list[int]]:
    return (
        isinstance(values, list)
        and len(values) <= _MAX_AXES
        and all(type(value) is int and 0 <= value < 1 << 63 for value in values)
    )


def _tensor(file: File, name: str, entry: Any, data_start: int) -> PlainTensor:
    if not isinstance(entry, _Entry):
        raise _damaged(file, f"{name} lacks a valid dtype, shape or data_offsets")
    dtype, shape, start, size = entry
    if dtype not in DTYPES:
        raise CheckpointError(
            ErrorCode.UNSUPPORTED_DTYPE,
            f"{file.uri}: {name} has the dtype {dtype!r}, which cannot be read; "
            "start from the model's unquantized weights",
        )
    if size != (needed := math.prod(shape) * DTYPES[dtype].itemsize):
        raise _damaged(file, f"{name} is {dtype} {list(shape)}, so {needed} bytes, but has {size}")
    return PlainTensor(name, shape, DTYPES[dtype], file, data_start + start)


def _check_contiguous(file: File, tensors: list[PlainTensor], position: int) -> None:
    for tensor in tensors:
        if tensor.offset != position:
            fault = "overlaps the tensor before it" if tensor.offset < position else "follows a gap"
            raise _damaged(file, f"{tensor.name} {fault}")
        position += tensor.stored_bytes
    if position > file.size:
        raise truncated(file, position)
    if position < file.size:
        raise _damaged(file, f"{file.size - position} bytes follow its last tensor")


def header_bytes(
    tensors: Iterable[tuple[str, DType, tuple[int, ...]]], metadata: Mapping[str, str]
) -> bytes:
    """Returns the header for tensors in this order. Their data starts at a multiple of 8."""
    # Entry by entry, as one document of all entries would take five times the memory.
    text = bytearray(
        json.dumps({"__metadata__": dict(metadata)}, separators=(",", ":"))[:-1].encode()
    )
    position = 0
    for name, dtype, shape in tensors:
        stop = position + math.prod(shape) * dtype.itemsize
        text += (
            f',{json.dumps(name)}:{{"dtype":"{_DTYPE_NAMES[dtype]}",'
            f'"shape":[{",".join(map(str, shape))}],"data_offsets":[{position},{stop}]}}'
        ).encode()
        position = stop
    text += b"}" + b" " * (-(len(text) + 1) % 8)
    return len(text).to_bytes(8, "little") + text
