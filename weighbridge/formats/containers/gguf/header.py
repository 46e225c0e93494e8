"""Parses a GGUF file's header as it is read. No count is believed before its bytes are there."""

import math
import struct
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from weighbridge.checkpoint.json_files import MAX_DOCUMENT_BYTES, refuse_lfs_pointer
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.formats.containers.gguf.types import TYPES, GgmlType
from weighbridge.formats.containers.safetensors.header import truncated
from weighbridge.storage.files import File

MAGIC = b"GGUF"
_MAX_KEYS = 1 << 16
_MAX_TENSORS = 1 << 18
_MAX_STRINGS = 1 << 21
_MAX_NAME_BYTES = 1024
_MAX_AXES = 8
_FIRST_READ_BYTES = 1 << 16
_LARGEST_READ_BYTES = 8 << 20

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    """The axes are in torch's order."""

    type_id: int
    offset: int
    """The offset counts from the start of the data."""

    @property
    def type(self) -> GgmlType | None:
        return TYPES.get(self.type_id)

    @property
    def size(self) -> int | None:
        return self.type.size_of(math.prod(self.shape)) if self.type else None


@dataclass(frozen=True)
class Header:
    file: File
    big_endian: bool
    metadata: dict[str, Any]
    """The values are Python scalars, lists of strings, and numpy arrays of numbers."""

    tensors: list[TensorInfo]
    data_start: int


def damaged(file: File, problem: str) -> CheckpointError:
    return CheckpointError(
        ErrorCode.INVALID_HEADER, f"{file.uri} is damaged: {problem}; convert or download it again"
    )


class _Cursor:
    def __init__(self, file: File) -> None:
        self.file = file
        self.order: Literal["little", "big"] = "little"
        self.subject = "the header"
        self._buffer = file.read(0, min(file.size, _FIRST_READ_BYTES))
        self._buffer_start = 0
        self._used = 0
        self._strings = 0
        refuse_lfs_pointer(file, self._buffer)

    @property
    def position(self) -> int:
        return self._buffer_start + self._used

    def require(self, size: int) -> None:
        if size > MAX_DOCUMENT_BYTES - self.position:
            raise damaged(self.file, f"{self.subject} claims {size} bytes; headers end at 100 MB")
        if size > self.file.size - self.position:
            raise CheckpointError(
                ErrorCode.TRUNCATED_FILE,
                f"{self.file.uri} is cut short or damaged: it ends inside {self.subject}; "
                "download it again",
            )

    def take(self, size: int) -> bytes:
        if self._used + size > len(self._buffer):
            self.require(size)
            start, held = self.position, self._buffer_start + len(self._buffer)
            # Reads grow with the header, so that a large one takes few requests.
            stop = max(start + size, held + min(3 * held, _LARGEST_READ_BYTES))
            more = self.file.read(held, min(stop, self.file.size))
            self._buffer = self._buffer[self._used :] + more
            self._buffer_start, self._used = start, 0
        self._used += size
        return self._buffer[self._used - size : self._used]

    def unsigned(self, size: int) -> int:
        return int.from_bytes(self.take(size), self.order)

    def name(self, subject: str) -> str:
        self.subject = subject
        size = self.unsigned(8)
        if not 0 < size <= _MAX_NAME_BYTES:
            raise damaged(self.file, f"{subject} has a name of {size} bytes")
        try:
            self.subject = self.take(size).decode()
        except UnicodeDecodeError:
            raise damaged(self.file, f"the name of {subject} is not UTF-8") from None
        return self.subject

    def value(self) -> Any:
        kind = self.unsigned(4)
        if kind == _STRING:
            return self._texts(1)[0]
        if kind != _ARRAY:
            code = self._number_code(kind)
            return struct.unpack(code, self.take(struct.calcsize(code)))[0]
        kind, count = self.unsigned(4), self.unsigned(8)
        if kind == _STRING:
            return self._texts(count)
        code = self._number_code(kind)
        return np.frombuffer(self.take(count * struct.calcsize(code)), code)

    def _number_code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise damaged(self.file, f"{self.subject} has the unknown value type {kind}")
        return ("<" if self.order == "little" else ">") + _NUMBERS[kind]

    def _texts(self, count: int) -> list[str]:
        self._strings += count
        if self._strings > _MAX_STRINGS:
            raise damaged(self.file, f"{self.subject} claims {count} strings, over the limit")
        texts: list[str] = []
        while len(texts) < count:
            texts.append(self.take(self.unsigned(8)).decode(errors="surrogateescape"))
            texts += self._held_texts(count - len(texts))
        return texts

    def _held_texts(self, most: int) -> list[str]:
        """Returns the strings that lie wholly in the buffer, as a call for each is too slow."""
        size_at = struct.Struct("<Q" if self.order == "little" else ">Q").unpack_from
        buffer, used, held, texts = self._buffer, self._used, len(self._buffer), []
        for _ in range(most):
            start = used + 8
            if start > held or (stop := start + size_at(buffer, used)[0]) > held:
                break
            texts.append(buffer[start:stop].decode("utf-8", "surrogateescape"))
            used = stop
        self._used = used
        return texts


def read_header(file: File) -> Header:
    """Checks the whole header. A tensor's type may be unknown; all else about it is sound."""
    cursor = _Cursor(file)
    if cursor.take(4) != MAGIC:
        raise damaged(file, "it does not start as a GGUF file does")
    written = cursor.take(4)
    cursor.order = "big" if written[:2] == b"\0\0" else "little"
    if (version := int.from_bytes(written, cursor.order)) not in (2, 3):
        raise CheckpointError(
            ErrorCode.UNSUPPORTED_VERSION,
            f"{file.uri} is GGUF version {version}, and only 2 and 3 can be read; convert the "
            "model again with a current llama.cpp",
        )
    tensor_count, key_count = cursor.unsigned(8), cursor.unsigned(8)
    if tensor_count > _MAX_TENSORS or key_count > _MAX_KEYS:
        raise damaged(file, f"it claims {tensor_count} tensors and {key_count} keys")
    metadata: dict[str, Any] = {}
    for index in range(key_count):
        key = cursor.name(f"key {index}")
        if key in metadata:
            raise damaged(file, f"the key {key} appears twice")
        metadata[key] = cursor.value()
    tensors = [_tensor_info(cursor, index) for index in range(tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise damaged(file, "general.alignment is not a positive integer")
    data_start = cursor.position + -cursor.position % alignment
    header = Header(file, cursor.order == "big", metadata, tensors, data_start)
    _check_offsets(header, alignment)
    return header


def _tensor_info(cursor: _Cursor, index: int) -> TensorInfo:
    name = cursor.name(f"tensor {index}")
    if (axes := cursor.unsigned(4)) > _MAX_AXES:
        raise damaged(cursor.file, f"{name} claims {axes} axes")
    shape = tuple(reversed([cursor.unsigned(8) for _ in range(axes)]))
    info = TensorInfo(name, shape, cursor.unsigned(4), cursor.unsigned(8))
    if math.prod(max(size, 1) for size in shape) >= 1 << 56 or info.offset >= 1 << 60:
        raise damaged(cursor.file, f"the shape or offset of {name} overflows")
    if info.type and (shape or (1,))[-1] % info.type.block_elements:
        raise damaged(
            cursor.file, f"{name} is {shape}, but rows must be whole {info.type.name} blocks"
        )
    return info


def _check_offsets(header: Header, alignment: int) -> None:
    """A gap is refused, as llama.cpp refuses it: a fork may give a type's id another size."""
    file, end, is_known = header.file, 0, True
    for info in sorted(header.tensors, key=lambda info: (info.offset, info.size or 0)):
        if info.offset < end:
            raise damaged(file, f"{info.name} overlaps the tensor before it")
        if info.offset % alignment or (is_known and info.offset >= end + alignment):
            raise damaged(file, f"{info.name} follows a gap, or is not aligned")
        end, is_known = info.offset + (info.size or 0), info.size is not None
    if header.tensors and header.data_start + end > file.size:
        raise truncated(file, header.data_start + end)
