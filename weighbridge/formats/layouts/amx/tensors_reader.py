"""Reads the layout `tensors` back, by what each file's header says of its tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.checkpoint.config import FLOAT_DTYPES
from weighbridge.checkpoint.views import Transposed, stacked
from weighbridge.formats.layouts.amx.latent_attention import KV_B_PROJ, derived_names, rebuild
from weighbridge.formats.layouts.amx.unpacking import (
    METADATA_KEY,
    RULES,
    TENSORS_FORMAT,
    Narrowed,
    StoredWeights,
    damaged,
    in_blocks,
)
from weighbridge.formats.layouts.amx.views import CheckedCopies
from weighbridge_kernels.dtypes import F32


class TensorRecord(BaseModel, frozen=True):
    form: Literal["packed", "derived", "widened"]
    shape: tuple[NonNegativeInt, ...]
    """This is its shape before packing, and after any transpose."""

    is_transposed: bool = False
    dtype: str = Field(default="float32", pattern="^(b?float16|float32)$")
    """A widened tensor had this dtype in the source."""


class FileRecord(BaseModel, frozen=True):
    layout: Literal["tensors"] = "tensors"
    tensors: dict[str, TensorRecord]
    """These tensors are not stored as in the source. Their scales are not listed."""


def recognizes(headers: Sequence[Mapping[str, Any]]) -> bool:
    return any(METADATA_KEY in header for header in headers)


def decode(stored: Checkpoint, headers: Sequence[Mapping[str, Any]]) -> Checkpoint:
    """`headers` has the metadata of each file."""
    try:
        files = [FileRecord.model_validate_json(header[METADATA_KEY]) for header in headers]
    except (KeyError, ValueError):
        problem = "it is packed for AMX, but not every file's header tells how"
        raise damaged(stored.uri, problem) from None
    weights = StoredWeights(stored.uri, stored.tensors)
    restored: dict[str, Tensor] = {}
    derived: dict[str, list[Tensor]] = {}
    for name, record in (item for file in files for item in file.tensors.items()):
        if record.form == "widened":
            widened = weights.take_as(name, F32, record.shape)
            restored[name] = Narrowed(widened, FLOAT_DTYPES[record.dtype])
            continue
        matrices = weights.take_packed(name, weights[name].dtype, record.shape)
        if record.form == "derived":
            derived[name] = matrices
            continue
        matrices = [Transposed(m) if record.is_transposed else m for m in matrices]
        restored[name] = stacked(name, (*record.shape[:-2], *matrices[0].shape), matrices)
    for name, tensor in restored.items():
        if name.endswith(KV_B_PROJ) and derived:
            tensor = _checked_against(tensor, [derived.pop(n, []) for n in derived_names(name)])
        restored[name] = in_blocks(tensor)
    restored |= weights
    config = stored.config and {
        k: v for k, v in stored.config.items() if k != "quantization_config"
    }
    tensors = {name: restored[name] for name in stored.tensors if name in restored}
    return replace(stored, format=TENSORS_FORMAT, config=config, tensors=tensors, rules=RULES)


def _checked_against(kv_b_proj: Tensor, halves: list[list[Tensor]]) -> Tensor:
    """The derived tensors are in no reference, so reading their origin checks them."""
    if not any(halves):
        return kv_b_proj
    mismatch = damaged(kv_b_proj.name, "w_kc and w_vc do not hold its values")
    try:
        return CheckedCopies([kv_b_proj, rebuild(kv_b_proj, *halves)], mismatch.message)
    except ValueError:
        raise mismatch from None
