"""What a target makes of a checkpoint's headers: all that will be written, before any of it is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from weighbridge.checkpoint import Config
from weighbridge.contract.findings import Finding
from weighbridge.writing.engine import WeightFile


class Fate(NamedTuple):
    """Holds what a `TensorFate` does, in a sixth of the memory."""

    name: str
    shape: tuple[int, ...]
    action: str
    reason: str


@dataclass(frozen=True)
class Blueprint:
    files: Sequence[WeightFile]
    config: Config | None
    fates: Sequence[Fate]
    """One for each tensor of the source. Those whose action is `drop` are not looked for."""

    documents: Mapping[str, Callable[[Mapping[str, Any]], bytes]]
    """Small files such as the index, each made from the notes of all weight files' streams.

    The functions must be storable."""

    findings: Sequence[Finding] = ()
    loads_without_config: bool = False
    """Whether the weight files are usable alone, and so stay hidden until the verdict."""

    details: Mapping[str, Any] | None = None
    """What a consumer needs to know of the layout; it goes into the manifest."""

    tensor_parallel_sizes: list[int] | None = None
