"""The 4-bit layout of bitsandbytes, in which each weight carries its own settings as JSON."""

from collections.abc import Iterable
from functools import cached_property
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveInt, ValidationError

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.refusals import listed_modules, unsupported
from weighbridge.checkpoint.views import View
from weighbridge.contract.document import Document
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.formats.layouts.layout import Declares, Layout
from weighbridge.formats.layouts.parts import Parts, refuse_leftover_config
from weighbridge.formats.layouts.replaced_layers import as_in_class, linear_layers_but
from weighbridge.formats.schemes.nf4 import ENCODINGS, Blocks, NestedScales, TableTensor, as_column
from weighbridge.formats.schemes.scheme import WrongPartError
from weighbridge_kernels.dtypes import F32, U8, Array, DType

_STATE = ".weight.quant_state.bitsandbytes__"
_MAX_STATE_BYTES = 4096


class _State(Document):
    shape: Annotated[tuple[PositiveInt, ...], Field(min_length=2, max_length=3)]
    blocksize: PositiveInt
    nested_blocksize: PositiveInt | None = None
    nested_offset: float = 0


class BitsAndBytes(Layout):
    method = "bitsandbytes"
    markers = tuple(_STATE + kind for kind in ENCODINGS)

    def is_named_by(self, declared: Config) -> bool:
        return super().is_named_by(declared) or bool(declared.get("load_in_4bit"))

    def read(self, stored: Checkpoint, declared: Config) -> Iterable[Tensor]:
        refuse_leftover_config(stored, self.method)
        if any(name.endswith(".SCB") for name in stored.tensors):
            raise unsupported(stored, "is quantized with bitsandbytes to 8 bits")
        parts = Parts(stored)
        for name in stored.tensors:
            if name.endswith(".weight.absmax"):
                _read_weight(parts, name.removesuffix(".weight.absmax"))
        return parts.tensors()

    def declares(self, stored: Checkpoint, declared: Config) -> Declares:
        if not declared or declared.get("load_in_4bit") is False:
            return lambda names: False
        return linear_layers_but(stored, listed_modules(stored, declared, "llm_int8_skip_modules"))


def _read_weight(parts: Parts, module: str) -> None:
    codes = parts.stored.tensors.get(f"{module}.weight") or parts.take(module, "weight")
    absmax = parts.take(module, "weight.absmax")
    text = parts.take(module, " ".join(_STATE[1:] + kind for kind in ENCODINGS))
    if text.dtype != U8 or text.stored_bytes > _MAX_STATE_BYTES:
        raise WrongPartError(text, f"JSON of at most {_MAX_STATE_BYTES} bytes")
    state = _parse(text, parts.read_once_per_kind(text, codes))
    own_state, scales = _OwnState(text, state), as_column(absmax)
    if state.nested_blocksize:
        table = parts.take(module, "weight.nested_quant_map")
        upper = as_column(parts.take(module, "weight.nested_absmax"))
        nested = Blocks(scales, 8, table, upper, state.nested_blocksize)
        nested.require(scales.rows)
        scales = NestedScales(nested, own_state)
    table = _Table(parts.take(module, "weight.quant_map"), own_state)
    blocks = Blocks(as_column(codes), 4, table, scales, state.blocksize)
    encoding = ENCODINGS[text.name.rpartition("__")[2]]
    parts.put(
        codes, as_in_class(parts.stored, TableTensor(codes.name, state.shape, encoding, blocks))
    )


def _parse(text: Tensor, content: Array) -> _State:
    try:
        return _State.model_validate_json(content.tobytes())
    except ValidationError:
        raise _unusable(text, "is not JSON with a `shape` and a `blocksize`") from None


def _unusable(text: Tensor, problem: str) -> CheckpointError:
    message = f"{text.name} {problem}; export it again, or start from the unquantized weights"
    return CheckpointError(ErrorCode.INCONSISTENT_CHECKPOINT, message, text.name)


class _OwnState(View):
    """This is a weight's `nested_offset`. The plan took its other settings from an earlier one."""

    def __init__(self, text: Tensor, planned: _State) -> None:
        super().__init__(text, (1, 1), F32)
        self.planned = planned

    @cached_property
    def offset(self) -> float:
        own = _parse(self.whole, self.whole.read())
        if own.model_copy(update={"nested_offset": self.planned.nested_offset}) != self.planned:
            raise _unusable(self.whole, "has another shape or block size than the layers like it")
        return own.nested_offset

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        return np.full((1, 1), self.offset, F32)


class _Table(View):
    """This table of values is read once, and only under settings that are as planned."""

    def __init__(self, table: Tensor, state: _OwnState) -> None:
        super().__init__(table, table.shape)
        self.state = state

    @cached_property
    def values(self) -> Array:
        self.state.read()
        return self.whole.read().copy()

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        return self.values
