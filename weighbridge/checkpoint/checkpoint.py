"""The one form that every reader gives and every target takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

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
class Checkpoint:
    uri: str
    format: str
    config: Config | None
    """The model's `config.json`, less anything that says how its weights are stored."""

    tensors: Mapping[str, Tensor]
    """Under their transformers or diffusers names. Scales are part of the weight they serve."""

    side_files: Mapping[str, File]
    """The tokenizer, the licence and the like."""

    findings: Sequence[Finding] = ()
    kv_scales: Mapping[tuple[int, str], Tensor] = field(default_factory=dict)
    """Those of an FP8 KV cache, by layer and `k` or `v`."""
    original_dtypes: Mapping[str, DType] = field(default_factory=dict)
    """Of tensors that the format stores more widely than the model had them."""

    is_diffusers: bool = False
    """Set by a reader that knows this without a config."""

    undecoded: "Checkpoint | None" = None
    """For a quantized layout, the codes, scales and config as a stock loader finds them."""

    def __post_init__(self) -> None:
        limit_tensors(self.uri, len(self.tensors))

    @property
    def stored_bytes(self) -> int:
        return sum(tensor.stored_bytes for tensor in self.tensors.values())

    def setting(self, key: str, default: Any = None) -> Any:
        """A value of the config, or of its language model's part."""
        config = self.config or {}
        for part in (config, config.get("text_config")):
            if isinstance(part, dict) and part.get(key) is not None:
                return part[key]
        return default
