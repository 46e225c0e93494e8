"""Between a model's tensors as they were saved and the members of SGLang's parameters.

A tied pair may be saved under either name or both, and experts one by one or stacked.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from weighbridge.checkpoint import CONFIG_NAME, Checkpoint, Tensor
from weighbridge.checkpoint.views import RowRange, matrices_of, stacked
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.formats.layouts.amx.architecture import Architecture, cannot_follow
from weighbridge.formats.layouts.amx.parameters import EMBEDDING, HEAD, Parameter
from weighbridge.formats.layouts.amx.views import Agreed

_RECOMPUTED = re.compile(r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)")


class Spelling(BaseModel, frozen=True):
    """How the source was saved, so that it can be given back the same way."""

    embedding_names: tuple[str, ...] = (EMBEDDING,)
    has_stacked_experts: bool = False


@dataclass(frozen=True)
class Members:
    tensors: Mapping[str, Tensor]
    """By the member's name. A tensor's own name is that of the source's tensor that holds it."""

    spelling: Spelling
    dropped: list[Tensor]


def _stacks(model: Architecture) -> dict[str, tuple[tuple[int, ...], list[str]]]:
    """Each stacked tensor's shape, and the members that its rows make."""
    stacks: dict[str, tuple[tuple[int, ...], list[str]]] = {}
    for layer in range(model.layers if model.experts else 0):
        module, experts = f"model.layers.{layer}.mlp.experts", range(model.experts)
        stacks[f"{module}.gate_up_proj"] = (
            (model.experts, 2 * model.intermediate, model.hidden),
            [f"{module}.{n}.{part}_proj.weight" for n in experts for part in ("gate", "up")],
        )
        stacks[f"{module}.down_proj"] = (
            (model.experts, model.hidden, model.intermediate),
            [f"{module}.{n}.down_proj.weight" for n in experts],
        )
    return stacks


def find_members(
    source: Checkpoint, model: Architecture, parameters: Sequence[Parameter]
) -> Members:
    left = dict(source.tensors)

    def take(name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = left.pop(name, None)
        if tensor is None or tensor.shape != shape or not tensor.is_float:
            found = "lacks it" if tensor is None else f"holds {tensor.dtype} {tensor.shape}"
            raise CheckpointError(
                ErrorCode.MISSING_TENSOR if tensor is None else ErrorCode.WRONG_SHAPE,
                f"{CONFIG_NAME} calls for {name} as floats {shape}, and {source.uri} {found}; "
                "check that the two belong together",
            )
        return tensor

    tensors: dict[str, Tensor] = {}
    tied = tuple(name for name in (EMBEDDING, HEAD) if model.is_tied and name in left)
    if tied:
        tensors[EMBEDDING] = Agreed(
            [take(name, (model.vocabulary, model.hidden)) for name in tied],
            f"{source.uri}: {HEAD} differs from {EMBEDDING}, and SGLang would keep only one; set "
            f"`tie_word_embeddings` to false in {CONFIG_NAME}",
        )
    stacks = _stacks(model)
    is_stacked = any(name in left for name in stacks)
    for name, (shape, names) in stacks.items() if is_stacked else ():
        rows = shape[0] * shape[1] // len(names)
        parts = RowRange(name, (len(names), rows, shape[2]), take(name, shape))
        tensors |= zip(names, matrices_of(parts), strict=True)
    for member in (member for parameter in parameters for member in parameter.members):
        if member.name not in tensors:
            tensors[member.name] = take(member.name, member.shape)
    for name in left:
        if not _RECOMPUTED.fullmatch(name):
            raise cannot_follow(source, f"SGLang's {model.family.class_name} has no {name}")
    spelling = Spelling(embedding_names=tied or (EMBEDDING,), has_stacked_experts=is_stacked)
    return Members(tensors, spelling, list(left.values()))


def respell(
    members: Mapping[str, Tensor], model: Architecture, spelling: Spelling
) -> dict[str, Tensor]:
    tensors = dict(members)
    embedding = tensors.pop(EMBEDDING)
    for name, (shape, names) in _stacks(model).items() if spelling.has_stacked_experts else ():
        tensors[name] = stacked(name, shape, [tensors.pop(member) for member in names])
    names = list(spelling.embedding_names)
    return {name: RowRange(name, embedding.shape, embedding) for name in names} | tensors
