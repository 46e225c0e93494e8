"""Reads a pickle as data. Nothing in it is imported or called: each call is only written down."""

import pickletools
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any


@dataclass(frozen=True)
class Global:
    name: str
    """The name includes its module."""


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    function: Any
    arguments: Any


@dataclass(frozen=True, eq=False, slots=True)
class Persistent:
    """torch refers to a storage by such a reference."""

    reference: Any


_shared_global = lru_cache(maxsize=64)(Global)  # Each tensor may name the same few again.

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("BINSTRING", "SHORT_BINSTRING", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "NONE"),
}


def read_pickle(file: IO[bytes]) -> Any:
    """Raises ValueError on anything malformed. The file is left at the pickle's end."""
    machine = _Machine()
    try:
        for opcode, argument, _ in pickletools.genops(file):
            machine.step(opcode.name, argument)
        return machine.stack.pop()
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"malformed pickle ({type(error).__name__})") from None


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def _since_mark(self) -> list[Any]:
        items, self.stack = self.stack, self._outer.pop()
        return items

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _push(self, value: Any) -> None:
        self.stack.append(value)

    def _set_items(self, items: list[Any]) -> None:
        if isinstance(self.stack[-1], dict):
            for key, value in zip(items[::2], items[1::2], strict=True):
                # Hashing a nested key could take any time, and no tensor's name is one.
                self.stack[-1][key if isinstance(key, str | int) else object()] = value

    def _extend(self, items: list[Any]) -> None:
        if isinstance(self.stack[-1], list):
            self.stack[-1] += items

    def _call(self, function: Any, arguments: Any) -> None:
        if function != Global("collections.OrderedDict"):
            self._push(Call(function, arguments))
            return
        self._push({})
        for pair in arguments[0] if arguments else ():  # as Python 2 wrote it
            self._set_items(list(pair))

    def step(self, opcode: str, argument: Any) -> None:
        match opcode:
            case _ if opcode in _LITERALS:
                self._push(argument)
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
            case "BINGET" | "LONG_BINGET":
                self._push(self._memo[argument])
            case "MARK":
                self._outer.append(self.stack)
                self.stack = []
            case "NEWTRUE" | "NEWFALSE":
                self._push(opcode == "NEWTRUE")
            case "EMPTY_DICT":
                self._push({})
            case "EMPTY_LIST" | "EMPTY_SET":
                self._push([])
            case "EMPTY_TUPLE":
                self._push(())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                self._push(tuple(self._pop(int(opcode[-1]))))
            case "TUPLE" | "FROZENSET":
                self._push(tuple(self._since_mark()))
            case "SETITEM" | "SETITEMS":
                self._set_items(self._pop(2) if opcode == "SETITEM" else self._since_mark())
            case "APPEND" | "APPENDS" | "ADDITEMS":
                self._extend(self._pop(1) if opcode == "APPEND" else self._since_mark())
            case "GLOBAL":
                self._push(_shared_global(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                self._push(Global(".".join(self._pop(2))))
            case "REDUCE" | "NEWOBJ":
                self._call(*self._pop(2))
            case "BINPERSID":
                self._push(Persistent(self.stack.pop()))
            case "BUILD":
                self.stack.pop()  # an object's attributes, such as a state dict's `_metadata`
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"the pickle instruction {opcode} has no place in a state dict")
