"""Reads a GGUF's keys, and checks their types."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError

_REQUIRED: Any = object()


def short_float(value: float) -> float:
    """Returns the shortest decimal that is the same float32: 1e-05, not 9.99999975e-06."""
    with np.errstate(over="ignore"):
        narrow = np.float32(value)
    return float(str(narrow)) if float(narrow) == value else value


class InvalidKeyError(CheckpointError):
    def __init__(self, code: ErrorCode, message: str, problem: str = "") -> None:
        """`problem` is the message without its cure."""
        super().__init__(code, message)
        self.problem = problem


class Metadata:
    """This holds the keys under one prefix, and remembers which were asked for."""

    def __init__(self, uri: str, values: Mapping[str, Any], prefix: str) -> None:
        self.uri = uri
        self.prefix = prefix
        own = (key for key in values if key.startswith(prefix))
        self._values = {key.removeprefix(prefix): values[key] for key in own}
        self._asked: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def unread_keys(self) -> list[str]:
        return [self.prefix + key for key in self._values if key not in self._asked]

    def ignore(self, *keys: str) -> None:
        self._asked.update(keys)

    def count(self, key: str, default: Any = _REQUIRED, least: int = 1) -> Any:
        def accepts(value: Any) -> bool:
            return type(value) is int and least <= value < 1 << 32

        return self._scalar(key, default, accepts, f"one integer of at least {least}")

    def count_of_layer(self, key: str, layer: int) -> int:
        """The key may have one count, or one for each layer."""
        counts = self._values.get(key)
        if not isinstance(counts, np.ndarray):
            return int(self.count(key))
        self._asked.add(key)
        if counts.dtype.kind not in "iu" or layer >= len(counts) or counts[layer] < 1:
            raise self.invalid(key, f"has no positive integer for layer {layer}")
        return int(counts[layer])

    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        def accepts(value: Any) -> bool:
            return type(value) in (int, float) and math.isfinite(value) and value >= 0

        value = self._scalar(key, default, accepts, "one finite number that is not negative")
        return short_float(value) if key in self else value

    def flag(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._scalar(key, default, lambda value: type(value) is bool, "true or false")

    def text(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._get(key, default, lambda value: type(value) is str, "a string")

    def texts(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._get(key, default, lambda value: type(value) is list, "a list of strings")

    def numbers(self, key: str, length: int | None, default: Any = _REQUIRED) -> Any:
        def accepts(value: Any) -> bool:
            return isinstance(value, np.ndarray) and length in (None, len(value))

        found = self._get(key, default, accepts, f"a list of {length or 'some'} numbers")
        return found.tolist() if key in self else found

    def invalid(self, key: str, problem: str) -> InvalidKeyError:
        problem = f"{self.uri}: {self.prefix}{key} {problem}"
        cure = "convert the model again, or set `names` to `stored` to get the tensors as they are"
        return InvalidKeyError(ErrorCode.INVALID_METADATA, f"{problem}; {cure}", problem)

    def _scalar(self, key: str, default: Any, accepts: Callable[[Any], bool], kind: str) -> Any:
        value = self._values.get(key)
        # A value may be given for each layer.
        if isinstance(value, np.ndarray) and len(value) and (value == value[0]).all():
            self._values[key] = value[0].item()
        return self._get(key, default, accepts, kind)

    def _get(self, key: str, default: Any, accepts: Callable[[Any], bool], kind: str) -> Any:
        self._asked.add(key)
        if key not in self._values:
            if default is _REQUIRED:
                raise self.invalid(key, "is missing")
            return default
        if not accepts(self._values[key]):
            raise self.invalid(key, f"must be {kind}")
        return self._values[key]
