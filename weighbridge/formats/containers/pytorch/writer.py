"""Streams a state dict as `torch.save` would write it: one ZIP64 archive of known size."""

import math
import pickle
import struct
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from weighbridge.formats.containers.pytorch.state_dict import TYPED_STORAGES, UNTYPED_STORAGE
from weighbridge.storage.storable import storable
from weighbridge.writing.engine import Segment, Stream, WeightFile
from weighbridge.writing.stored import PlannedTensor

_STORAGE_CLASSES = {dtype: name for name, dtype in TYPED_STORAGES.items()}
_ALIGNMENT = 64  # as torch's own, for `mmap=True`
_SEE_ZIP64 = 0xFFFFFFFF
# Version 4.5 (ZIP64); sizes and CRC follow the data; stored; midnight on 1 January 1980.
_MEMBER_FIELDS = struct.pack("<5H", 45, 0x08, 0, 0, 0x21)


@dataclass(frozen=True)
class _Member:
    path: bytes
    offset: int
    size: int

    def header(self) -> bytes:
        extra = struct.pack("<HHQQ", 1, 16, 0, 0)
        padding = -(self.offset + 30 + len(self.path) + len(extra) + 4) % _ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + bytes(padding)
        sizes = struct.pack("<3I2H", 0, _SEE_ZIP64, _SEE_ZIP64, len(self.path), len(extra))
        return b"PK\3\4" + _MEMBER_FIELDS + sizes + self.path + extra

    def descriptor(self, crc: int) -> bytes:
        return b"PK\7\x08" + struct.pack("<IQQ", crc, self.size, self.size)

    def directory_entry(self, crc: int) -> bytes:
        extra = struct.pack("<HH3Q", 1, 24, self.size, self.size, self.offset)
        sizes = struct.pack("<3I2H", crc, _SEE_ZIP64, _SEE_ZIP64, len(self.path), len(extra))
        place = struct.pack("<3H2I", 0, 0, 0, 0, _SEE_ZIP64)
        return b"PK\1\2\x2d\0" + _MEMBER_FIELDS + sizes + place + self.path + extra

    def observe(self, stream: Stream, data: memoryview) -> None:
        checksums = stream.memory(_Checksums)
        checksums[self] = zlib.crc32(data, checksums[self])

    def write_descriptor(self, stream: Stream) -> None:
        stream.then(lambda: self.descriptor(stream.memory(_Checksums)[self]))


class _Checksums(Counter[_Member]):
    """Each member's CRC-32 covers the bytes that have been written so far."""


def pt_file(name: str, tensors: Sequence[PlannedTensor]) -> WeightFile:
    return WeightFile(name, partial(_segments, tensors))


def _contents(tensors: Sequence[PlannedTensor]) -> Iterator[tuple[str, Segment]]:
    yield "data.pkl", Segment.of(_pickle(tensors))
    yield "byteorder", Segment.of(b"little")
    yield from ((f"data/{key}", tensor.segment()) for key, tensor in enumerate(tensors))
    yield "version", Segment.of(b"3\n")


@storable
def _segments(tensors: Sequence[PlannedTensor]) -> Iterator[Segment]:
    members, position = [], 0
    for path, content in _contents(tensors):
        member = _Member(f"archive/{path}".encode(), position, content.size)
        segments = [
            Segment.of(member.header()),
            Segment(content.tensor, content.size, content.write, member.observe),
            Segment(None, len(member.descriptor(0)), member.write_descriptor),
        ]
        members.append(member)
        position += sum(segment.size for segment in segments)
        yield from segments

    def write_directory(stream: Stream) -> None:
        stream.then(partial(_directory, members, position, stream.memory(_Checksums)))

    yield Segment(None, len(_directory(members, position, {})), write_directory)


def _directory(members: list[_Member], offset: int, crcs: dict[_Member, int]) -> bytes:
    entries = b"".join(member.directory_entry(crcs.get(member, 0)) for member in members)
    count, size = len(members), len(entries)
    end64 = b"PK\6\6" + struct.pack("<Q2H2I4Q", 44, 45, 45, 0, 0, count, count, size, offset)
    locator = b"PK\6\7" + struct.pack("<IQI", 0, offset + size, 1)
    end = b"PK\5\6" + struct.pack("<4H2IH", 0, 0, 0xFFFF, 0xFFFF, _SEE_ZIP64, _SEE_ZIP64, 0)
    return entries + end64 + locator + end


# Written instruction by instruction: Python's pickler would have to import torch to name it.
def _pickle(tensors: Sequence[PlannedTensor]) -> bytes:
    items = (_text(tensor.name) + _tensor(str(key), tensor) for key, tensor in enumerate(tensors))
    start = pickle.PROTO + b"\2" + pickle.EMPTY_DICT + pickle.MARK
    return start + b"".join(items) + pickle.SETITEMS + pickle.STOP


def _tensor(key: str, tensor: PlannedTensor) -> bytes:
    storage_class = _STORAGE_CLASSES.get(tensor.dtype)
    count = math.prod(tensor.shape) if storage_class else tensor.size
    kind = _global(storage_class or UNTYPED_STORAGE)
    storage = _tuple(_text("storage"), kind, _text(key), _text("cpu"), _number(count))
    strides = (math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape)))
    arguments = _tuple(
        storage + pickle.BINPERSID,
        _number(0),
        _tuple(*map(_number, tensor.shape)),
        _tuple(*map(_number, strides)),
        pickle.NEWFALSE,
        _global("collections.OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE,
        b"" if storage_class else _global(f"torch.{tensor.dtype.name}"),
    )
    rebuild = f"torch._utils._rebuild_tensor_v{2 if storage_class else 3}"
    return _global(rebuild) + arguments + pickle.REDUCE


def _text(text: str) -> bytes:
    encoded = text.encode()
    return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded


def _number(number: int) -> bytes:
    return pickle.LONG1 + b"\x08" + struct.pack("<q", number)


def _global(name: str) -> bytes:
    module, _, attribute = name.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{attribute}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE
