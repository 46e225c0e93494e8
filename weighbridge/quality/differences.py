"""Lists the values in which two nested documents differ."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_MAX_DESCRIBED = 6
_MAX_CHARACTERS = 80


class Difference(NamedTuple):
    path: str
    theirs: Any
    ours: Any

    @property
    def key(self) -> str:
        return self.path.rpartition(".")[2]


def differences(
    theirs: Mapping[Any, Any], ours: Mapping[Any, Any], prefix: str = ""
) -> Iterator[Difference]:
    """Yields each difference. A value that is left out counts as null."""
    for key in dict.fromkeys([*theirs, *ours]):
        first, second = theirs.get(key), ours.get(key)
        if isinstance(first, dict) and isinstance(second, dict):
            yield from differences(first, second, f"{prefix}{key}.")
        elif not _is_same(first, second):
            yield Difference(f"{prefix}{key}", first, second)


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    kinds = {type(first), type(second)}
    if float in kinds and kinds <= {int, float} and max(abs(first), abs(second)) < 1e300:
        return math.isclose(first, second, rel_tol=1e-5)  # GGUF keeps numbers as float32.
    return bool(first == second)


def describe(found: Sequence[Difference]) -> str:
    clauses = [f"{each.path} is {_show(each.ours)}, not {_show(each.theirs)}" for each in found]
    more = [f"and {len(found) - _MAX_DESCRIBED} more"] if len(found) > _MAX_DESCRIBED else []
    return "; ".join(clauses[:_MAX_DESCRIBED] + more)


def _show(value: Any) -> str:
    if value is None:
        return "unset"
    return f"{value:g}" if isinstance(value, float) else shortened(repr(value), _MAX_CHARACTERS)


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}…"
