"""The one form that every reader gives and every target takes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from weighbridge.checkpoint.encoding import InputQuantization
from weighbridge.checkpoint.tensor import Tensor
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.findings import Finding
from weighbridge.storage.files import File
from weighbridge.storage.storable import storable
from weighbridge_kernels.dtypes import DType

CONFIG_NAME = "config.json"

MAX_TENSORS = 1_000_000

Config = dict[str, Any]


def limit_tensors(uri: str, count: int) -> None:
    if count > MAX_TENSORS:
        message = f"{uri} has over {MAX_TENSORS:,} tensors, which is the limit; split it up"
        raise CheckpointError(ErrorCode.TOO_MANY_TENSORS, message)


@storable
@dataclass(frozen=True)
class FormatRules:
    """The checks know a stored format only by its rules. The defaults are those of plain files."""

    stock_loading: Literal["plain", "quantized", "none"] = "plain"
    """transformers loads the files as plain weights, under a quantization config, or not at all."""
    holds_whole_model: bool = True
    """The format has a place for a model's towers, and for all of its small files."""
    holds_all_stop_tokens: bool = True
    blends_gates: bool = False
    """A mix of schemes gets gates between theirs, and not those of the coarsest."""
    kv_rounding: InputQuantization | None = None
    faults: Callable[["Checkpoint", bool], Iterable[Finding]] | None = None
    """Finds a runtime's faults that no values show, given whether we wrote the checkpoint."""
    launch_command: str | None = None
    """Only this command, run in their folder, serves files that were packed for one server."""


@storable
@dataclass(frozen=True)
class Checkpoint:
    uri: str
    format: str
    config: Config | None
    """This is the model's `config.json`, less anything that says how its weights are stored."""
    tensors: Mapping[str, Tensor]
    """They have their transformers or diffusers names. Scales are part of the weight they serve."""
    side_files: Mapping[str, File]
    """These are the tokenizer, the licence and the like."""
    findings: Sequence[Finding] = ()
    kv_scales: Mapping[tuple[int, str], Tensor] = field(default_factory=dict)
    """A quantized KV cache has a scale for each layer's `k` and `v`."""
    original_dtypes: Mapping[str, DType] = field(default_factory=dict)
    """The model had these dtypes for tensors that the format stores more widely."""
    is_diffusers: bool = False
    """A reader sets this if it knows so without a config."""
    undecoded: "Checkpoint | None" = None
    """A quantized layout's codes, scales and config are here as a stock loader finds them."""
    rules: FormatRules = FormatRules()

    def __post_init__(self) -> None:
        limit_tensors(self.uri, len(self.tensors))

    @property
    def stored_bytes(self) -> int:
        return sum(tensor.stored_bytes for tensor in self.tensors.values())

    def setting(self, key: str, default: Any = None) -> Any:
        """Returns a value of the config, or of its language model's part."""
        config = self.config or {}
        for part in (config, config.get("text_config")):
            if isinstance(part, dict) and part.get(key) is not None:
                return part[key]
        return default


class Edit(Protocol):
    """An edit gives a checkpoint other tensors, as views that read nothing until they are read."""

    def __call__(self, checkpoint: Checkpoint, /) -> Checkpoint: ...
