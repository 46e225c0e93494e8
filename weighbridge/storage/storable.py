"""Writes the objects of a plan as compressed JSON, and rebuilds them in another process.

What is read back is not trusted, which rules pickle out. It can name only the classes and functions
that are marked `storable`, which compute on arrays, and only the files that its reader hands over.

Objects are numbered as they are written, so those that were shared stay shared. Each line of JSON
handles many of one kind at once, as a line for each would take longer than planning does. A column
holds either `values`, or the `numbers` of earlier objects.

| Line | Meaning |
|---|---|
| `["new", class, count]` | Adds objects that have no fields yet. |
| `["set", first, stop, field, column]` | Sets a field of the objects in this range of numbers. |
| `["make", kind, lengths, column]` | Adds objects, such as tuples, each from so many items. |
| `["end", column]` | Completes a value. The numbers then start anew. |
"""

import gzip
import json
import threading
from base64 import b64decode, b64encode
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from functools import cache, partial
from importlib import import_module
from io import BytesIO
from itertools import chain, count, islice, repeat
from operator import attrgetter
from types import FunctionType
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel

from weighbridge.contract.document import Document
from weighbridge.contract.job import Action
from weighbridge.contract.options import KEEP_UNKNOWN_FIELDS, Options
from weighbridge.storage.files import File
from weighbridge_kernels.dtypes import DType

T = TypeVar("T")

_SCALARS = {str, int, float, bool, type(None)}
_LOCK = type(threading.Lock())
_marked: set[Any] = {Action, Document, Options}


def storable(definition: T) -> T:
    """Lets a stored plan name this function, or this class and its subclasses.

    Whoever can write to a workspace can then have it called with any arguments, so it must not
    open a path or a URL, start a program, or import or evaluate what it is given.
    """
    _marked.add(definition)
    return definition


def dump(values: Iterable[Any], files: Mapping[str, File]) -> bytes:
    """Returns the values as bytes, in which each of `files` is only its key."""
    content, keys = BytesIO(), {file: key for key, file in files.items()}
    with gzip.GzipFile(fileobj=content, mode="wb", compresslevel=1, mtime=0) as lines:
        for value in values:
            _Writer(lines.write, keys).write(value)
    return content.getvalue()


def load(content: bytes, files: Mapping[str, File]) -> Iterator[Any]:
    """Yields the values that were dumped, and rebuilds each only when it is asked for."""
    objects: list[Any] = []

    def items_of(column: Mapping[str, list[Any]]) -> Iterator[Any]:
        if "values" in column:
            return iter(column["values"])
        return map(objects.__getitem__, column["numbers"])

    for line in map(json.loads, gzip.GzipFile(fileobj=BytesIO(content))):
        match line:
            case "new", name, number:
                objects += map(object.__new__, repeat(_find(name), number))
            case "set", first, stop, field, column:
                _set_field(objects[first:stop], field, items_of(column))
            case "make", kind, lengths, column:
                items, make = items_of(column), _maker(kind, files)
                objects += [make(*islice(items, length)) for length in lengths]
            case "end", column:
                [value] = items_of(column)
                objects.clear()
                yield value


def _set_field(owners: list[Any], field: str, items: Iterable[Any]) -> None:
    # numpy would take a field named `__array_interface__` for a pointer.
    if field.startswith("__") or not all(map(_name_if_plain_class, {*map(type, owners)})):
        raise ValueError(f"{field} may not be set")
    deque(map(object.__setattr__, owners, repeat(field), items), maxlen=0)


class _Writer:
    def __init__(self, write: Callable[[bytes], object], keys: Mapping[File, str]) -> None:
        self._write, self._keys = write, keys
        self._objects: list[Any] = []  # Each is kept alive, so that its id is not reused.
        self._numbers: dict[int, int] = {}

    def write(self, value: Any) -> None:
        self._line("end", self._column([value]))

    def _line(self, *parts: Any) -> None:
        self._write(json.dumps(parts, separators=(",", ":")).encode())
        self._write(b"\n")

    def _column(self, items: list[Any]) -> dict[str, list[Any]]:
        if _SCALARS.issuperset(map(type, items)):
            return {"values": items}
        groups = defaultdict(list)
        for item in dict(zip(map(id, items), items, strict=True)).values():
            groups[item.__class__].append(item)
        for kind, group in groups.items():
            if fresh := [item for item in group if id(item) not in self._numbers]:
                if name := _name_if_plain_class(kind):
                    self._add_by_fields(name, fresh)
                else:
                    self._add_by_items(fresh)
        return {"numbers": [*map(self._numbers.__getitem__, map(id, items))]}

    def _number(self, group: list[Any]) -> None:
        self._numbers.update(zip(map(id, group), count(len(self._objects))))
        self._objects += group

    def _add_by_fields(self, name: str, group: list[Any]) -> None:
        slots = [
            slot for base in type(group[0]).__mro__ for slot in vars(base).get("__slots__", ())
        ]
        alike = defaultdict(list)
        for item in group:
            alike[tuple(getattr(item, "__dict__", ()))].append(item)
        first = len(self._objects)
        self._line("new", name, len(group))
        self._number([*chain(*alike.values())])
        for fields, items in alike.items():
            for field in (*slots, *fields):
                column = self._column([*map(attrgetter(field), items)])
                self._line("set", first, first + len(items), field, column)
            first += len(items)

    def _add_by_items(self, group: list[Any]) -> None:
        lengths: list[int] = []
        items: list[Any] = []
        for value in group:
            kind, own = _take_apart(value, self._keys)
            lengths.append(len(own))
            items += own
        self._line("make", kind, lengths, self._column(items))
        self._number(group)


def _take_apart(value: Any, keys: Mapping[File, str]) -> tuple[str, Sequence[Any]]:
    """Returns a value's kind, and the items from which that kind's maker rebuilds it."""
    if type(value) in _SCALARS:
        return "scalar", [value]
    match value:
        case partial() if not value.keywords:
            return "partial", (value.func, *value.args)
        case list() | tuple() if type(value) in (list, tuple):
            return type(value).__name__, value
        case dict():
            return "dict", [list(value), list(value.values())]
        case FunctionType():
            return "function", [_name_of(value)]
        case np.dtype():
            return "dtype", [value.name]
        case np.ndarray():
            return "array", [value.tobytes(), value.dtype, value.shape]
        case bytes():
            return "bytes", [b64encode(value).decode()]
        case File():
            return "file", [keys[value]]
        case BaseModel():
            return _name_of(type(value)), [value.model_dump_json(exclude_unset=True)]
        case Enum():
            return _name_of(type(value)), [value.value]
        case tuple():
            return _name_of(type(value)), value
        case _ if type(value) is _LOCK:
            return "lock", []
    raise TypeError(f"{value!r} is not marked as storable")


def _maker(kind: str, files: Mapping[str, File]) -> Callable[..., Any]:
    makers: dict[str, Callable[..., Any]] = {
        "scalar": lambda value: value,
        "partial": partial,
        "list": lambda *items: list(items),
        "tuple": lambda *items: items,
        "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
        "function": _find_function,
        "dtype": _number_type,
        "array": lambda data, dtype, shape: np.frombuffer(data, dtype).reshape(shape),
        "bytes": b64decode,
        "file": files.__getitem__,
        "lock": threading.Lock,
    }
    if kind in makers:
        return makers[kind]
    found: type[Any] = _find(kind)
    if issubclass(found, BaseModel):
        return partial(found.model_validate_json, context=KEEP_UNKNOWN_FIELDS)
    if issubclass(found, Enum | tuple):
        return found
    raise ValueError(f"{kind} is stored without its fields")


def _number_type(name: Any) -> DType:
    dtype: DType = np.dtype(name)
    if dtype.hasobject:  # Its bytes would be taken for pointers.
        raise ValueError(f"{dtype} is no type of number")
    return dtype


def _is_marked(definition: Any) -> bool:
    if isinstance(definition, type):
        return not _marked.isdisjoint(definition.__mro__)
    return isinstance(definition, FunctionType) and definition in _marked


@cache
def _name_if_plain_class(kind: type) -> str | None:
    """Returns the name of a storable class whose objects are no more than their fields."""
    is_plain = _is_marked(kind) and not issubclass(kind, BaseModel | Enum | tuple)
    return _name_of(kind) if is_plain else None


def _name_of(definition: Any) -> str:
    name = f"{definition.__module__}:{definition.__qualname__}"
    _find(name)
    return name


def _find_function(name: str) -> FunctionType:
    if not isinstance(found := _find(name), FunctionType):
        raise TypeError(f"{name} is no function")
    return found


@cache
def _find(name: str) -> Any:
    module, _, attribute = name.partition(":")
    is_ours = module.startswith("weighbridge.")
    found = getattr(import_module(module), attribute, None) if is_ours else None
    if not _is_marked(found):
        raise TypeError(f"{name} is not marked as storable")
    return found
