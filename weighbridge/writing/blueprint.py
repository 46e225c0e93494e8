"""What a target makes of a checkpoint's headers: all that will be written, before any of it is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from weighbridge.checkpoint import Config
from weighbridge.checkpoint.encoding import Activations
from weighbridge.contract.findings import Finding
from weighbridge.contract.job import Action
from weighbridge.writing.engine import WeightFile
from weighbridge.writing.grids import Roundable

SmallFiles = dict[str, Callable[[Mapping[str, Any]], bytes]]
"""Each file, such as the index, has a storable function that makes it from the streams' notes."""


class Fate(NamedTuple):
    """A fate holds what a `TensorFate` does, in a sixth of the memory."""

    name: str
    shape: tuple[int, ...]
    action: Action
    reason: str


class Quantized(NamedTuple):
    encoding: str
    activations: Activations


@dataclass(frozen=True)
class Blueprint:
    files: Sequence[WeightFile]
    config: Config | None
    fates: Sequence[Fate]
    """Each tensor of the source has one."""
    small_files: SmallFiles
    format: str
    """The result will be read back as a checkpoint of this format."""
    findings: Sequence[Finding] = ()
    loads_without_config: bool = False
    """The weight files are usable alone, and so stay hidden until the verdict."""
    details: Mapping[str, Any] | None = None
    """The manifest tells a consumer this much of the layout."""
    tensor_parallel_sizes: list[int] | None = None
    quantized: Mapping[str, Quantized] = field(default_factory=dict)
    """A quantizing target says here how it stores each weight that it takes."""
    roundable: Mapping[str, Roundable] = field(default_factory=dict)
    """These are the schemes of those among them whose codes are not simply the source's."""
