"""Reads a file of `torch.save`: a ZIP archive, or the plain sequence from before torch 1.6."""

import io
import math
import pickle
import struct
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from weighbridge.checkpoint.json_files import MAX_DOCUMENT_BYTES, refuse_lfs_pointer
from weighbridge.checkpoint.tensor import MAX_ROW_ELEMENTS, PlainTensor
from weighbridge.checkpoint.views import HeldMatrix
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.formats.containers.pytorch.state_dict import PickledTensor, find_tensors
from weighbridge.formats.containers.pytorch.unpickle import read_pickle
from weighbridge.storage.files import File
from weighbridge.storage.parallel import Pool
from weighbridge_kernels.dtypes import Array, DType

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
# zipfile raises RuntimeError for encryption and for an unknown compression.
_UNREADABLE = (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, struct.error)

Extents = Mapping[str, tuple[int, int]]
"""Extents give each storage's offset and size in the file."""


def read_archive(file: File) -> list[PlainTensor]:
    beginning = file.read(0, min(file.size, 64))
    refuse_lfs_pointer(file, beginning)
    try:
        tensors, extents = (_read_zip if beginning.startswith(b"PK") else _read_legacy)(file)
        return [_tensor(file, name, pickled, extents) for name, pickled in tensors.items()]
    except _UNREADABLE as error:
        raise CheckpointError(
            ErrorCode.INVALID_HEADER,
            f"{file.uri} cannot be read: {error}; download it again if it is cut short, or else "
            "save `model.state_dict()` as safetensors",
        ) from None


class _Seekable(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._file.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = min(self._position, self._file.size)
        data = self._file.read(start, min(start + len(buffer), self._file.size))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _read_zip(file: File) -> tuple[dict[str, PickledTensor], Extents]:
    with zipfile.ZipFile(io.BufferedReader(_Seekable(file), 1 << 16)) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}

        def content(name: str) -> bytes:
            if name not in members or members[name].file_size > MAX_DOCUMENT_BYTES:
                raise ValueError(f"it has no {name} of under 100 MB")
            if members[name].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it was compressed after torch wrote it")
            return archive.read(members[name])

        if "byteorder" in members and content("byteorder") != b"little":
            raise ValueError("it was saved on a big-endian machine")
        tensors = find_tensors(read_pickle(io.BytesIO(content("data.pkl"))))

    def extent(key: str) -> tuple[int, int]:
        info = members.get(f"data/{key}")
        if info is None or info.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"its storage {key} is missing or compressed")
        # Only the local header says how long its own name and padding are.
        lengths = struct.unpack("<HH", file.read(info.header_offset + 26, info.header_offset + 30))
        return info.header_offset + 30 + sum(lengths), info.file_size

    keys = list({pickled.storage for pickled in tensors.values()})
    with Pool(file.remote) as pool:
        return tensors, dict(zip(keys, pool.map(extent, keys), strict=True))


def _read_legacy(file: File) -> tuple[dict[str, PickledTensor], Extents]:
    # All pickles come first; each is small, but nothing says how small.
    size = 1 << 20
    while True:
        try:
            return _parse_legacy(file.read(0, min(size, file.size)))
        except ValueError:
            if size >= min(file.size, MAX_DOCUMENT_BYTES):
                raise
            size *= 10


def _parse_legacy(content: bytes) -> tuple[dict[str, PickledTensor], Extents]:
    stream = io.BytesIO(content)
    if not content.startswith(pickle.PROTO) or read_pickle(stream) != _LEGACY_MAGIC:
        raise ValueError("it does not start as a file of torch.save does")
    _version, _machine, state, keys = (read_pickle(stream) for _ in range(4))
    tensors = find_tensors(state)
    sizes = {pickled.storage: pickled.storage_bytes for pickled in tensors.values()}
    if not isinstance(keys, list) or not all(type(key) is str and key in sizes for key in keys):
        raise ValueError("it holds more than a state dict, in torch's old format")
    extents, position = {}, stream.tell()
    for key in keys:
        extents[key] = position + 8, sizes[key]  # after its count of elements
        position += 8 + sizes[key]
    return tensors, extents


def _tensor(file: File, name: str, pickled: PickledTensor, extents: Extents) -> PlainTensor:
    start, size = extents.get(pickled.storage, (0, -1))
    count = math.prod(pickled.shape)
    span = 1 + sum((n - 1) * s for n, s in zip(pickled.shape, pickled.strides, strict=True))
    end = (pickled.offset + span) * pickled.dtype.itemsize if count else 0
    if end > size or start + size > file.size:
        raise ValueError(f"{name} reaches past the end of its data")
    if count > max(span, MAX_ROW_ELEMENTS):
        raise ValueError(f"{name} is a broadcast of {span} values to {count}")
    offset = start + (pickled.offset * pickled.dtype.itemsize if count else 0)
    in_order = all(
        length == 1 or stride == math.prod(pickled.shape[axis + 1 :])
        for axis, (length, stride) in enumerate(zip(pickled.shape, pickled.strides, strict=True))
    )
    if in_order or not count:
        return PlainTensor(name, pickled.shape, pickled.dtype, file, offset)
    return _StridedTensor(name, pickled, file, offset, span)


class _StridedTensor(PlainTensor):
    """This tensor was saved as a transpose or a slice, so its rows are scattered."""

    def __init__(self, name: str, saved: PickledTensor, file: File, offset: int, span: int) -> None:
        super().__init__(name, saved.shape, saved.dtype, file, offset)
        self._end = offset + span * self.dtype.itemsize
        self._strides = [
            stride * self.dtype.itemsize if length > 1 else 0
            for length, stride in zip(saved.shape, saved.strides, strict=True)
        ]
        self._held = HeldMatrix(self.rows)

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        return self._held.take(start, stop, self._gather)[start:stop]

    def release(self) -> None:
        self._held.release()

    def _gather(self) -> Array:
        values = np.frombuffer(b"".join(self.file.chunks(self.offset, self._end)), self.dtype)
        scattered: Array = np.ndarray(self.shape, self.dtype, values, 0, self._strides)
        return np.ascontiguousarray(scattered).reshape(self.rows, self.cols)
