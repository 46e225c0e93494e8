"""One file of `torch.save`: a ZIP archive, or the plain sequence that torch wrote before 1.6."""

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Mapping
from functools import lru_cache
from typing import IO, Any

import numpy as np

from weighbridge.checkpoint.json_files import MAX_DOCUMENT_BYTES, refuse_lfs_pointer
from weighbridge.checkpoint.tensor import MAX_ROW_ELEMENTS, PlainTensor
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.formats.containers.pytorch.state_dict import View, find_views
from weighbridge.formats.containers.pytorch.unpickle import read_pickle
from weighbridge.storage.files import File
from weighbridge.storage.parallel import Pool
from weighbridge_kernels.dtypes import Array, DType

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C

Extents = Mapping[str, tuple[int, int]]
"""Each storage's offset and size in the file."""


def read_archive(file: File) -> list[PlainTensor]:
    beginning = file.read(0, min(file.size, 64))
    refuse_lfs_pointer(file, beginning)
    try:
        views, extents = (_read_zip if beginning.startswith(b"PK") else _read_legacy)(file)
        return [_tensor(file, name, view, extents) for name, view in views.items()]
    except (
        ValueError,
        EOFError,
        RuntimeError,  # zipfile's word for encrypted and for unknown compression
        zipfile.BadZipFile,
        zlib.error,
        struct.error,
    ) as error:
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


def _read_zip(file: File) -> tuple[dict[str, View], Extents]:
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
        views = find_views(read_pickle(io.BytesIO(content("data.pkl"))))

    def extent(key: str) -> tuple[int, int]:
        info = members.get(f"data/{key}")
        if info is None or info.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"its storage {key} is missing or compressed")
        # Only the local header says how long its own name and padding are.
        lengths = struct.unpack("<HH", file.read(info.header_offset + 26, info.header_offset + 30))
        return info.header_offset + 30 + sum(lengths), info.file_size

    keys = list({view.storage for view in views.values()})
    with Pool(file.remote) as pool:
        return views, dict(zip(keys, pool.map(extent, keys), strict=True))


def _read_legacy(file: File) -> tuple[dict[str, View], Extents]:
    # All pickles come first; each is small, but nothing says how small.
    size = 1 << 20
    while True:
        try:
            return _parse_legacy(io.BytesIO(file.read(0, min(size, file.size))))
        except ValueError:
            if size >= min(file.size, MAX_DOCUMENT_BYTES):
                raise
            size *= 10


def _parse_legacy(stream: IO[bytes]) -> tuple[dict[str, View], Extents]:
    if stream.read(1) != b"\x80" or stream.seek(0) or read_pickle(stream) != _LEGACY_MAGIC:
        raise ValueError("it does not start as a file of torch.save does")
    _version, _machine, pickled, keys = (read_pickle(stream) for _ in range(4))
    views = find_views(pickled)
    sizes = {view.storage: view.storage_bytes for view in views.values()}
    if not isinstance(keys, list) or not all(type(key) is str and key in sizes for key in keys):
        raise ValueError("it holds more than a state dict, in torch's old format")
    extents, position = {}, stream.tell()
    for key in keys:
        extents[key] = position + 8, sizes[key]  # after its count of elements
        position += 8 + sizes[key]
    return views, extents


def _tensor(file: File, name: str, view: View, extents: Extents) -> PlainTensor:
    start, size = extents.get(view.storage, (0, -1))
    count = math.prod(view.shape)
    span = 1 + sum((n - 1) * s for n, s in zip(view.shape, view.strides, strict=True))
    end = (view.offset + span) * view.dtype.itemsize if count else 0
    if end > size or start + size > file.size:
        raise ValueError(f"{name} reaches past the end of its data")
    if count > max(span, MAX_ROW_ELEMENTS):
        raise ValueError(f"{name} is a broadcast of {span} values to {count}")
    offset = start + (view.offset * view.dtype.itemsize if count else 0)
    in_order = all(
        length == 1 or stride == math.prod(view.shape[axis + 1 :])
        for axis, (length, stride) in enumerate(zip(view.shape, view.strides, strict=True))
    )
    if in_order or not count:
        return PlainTensor(name, view.shape, view.dtype, file, offset)
    return _StridedTensor(name, view, file, offset, span)


class _StridedTensor(PlainTensor):
    """Saved as a transpose or a slice. Its rows are scattered, so it is read whole."""

    def __init__(self, name: str, view: View, file: File, offset: int, span: int) -> None:
        super().__init__(name, view.shape, view.dtype, file, offset)
        self.span = span
        self.strides = [
            stride * view.dtype.itemsize * (length > 1)
            for length, stride in zip(view.shape, view.strides, strict=True)
        ]

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        return _gather(self)[start:stop]


@lru_cache(maxsize=2)
def _gather(tensor: _StridedTensor) -> Array:
    chunks = tensor.file.chunks(tensor.offset, tensor.offset + tensor.span * tensor.dtype.itemsize)
    values = np.frombuffer(b"".join(chunks), tensor.dtype)
    scattered: Array = np.ndarray(tensor.shape, values.dtype, values, 0, tensor.strides)
    return np.ascontiguousarray(scattered).reshape(tensor.rows, tensor.cols)
