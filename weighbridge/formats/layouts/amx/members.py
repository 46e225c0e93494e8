"""Finds the members of SGLang's parameters among a model's tensors, and gives those back.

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
from weighbridge.families.tying import HEAD
from weighbridge.formats.layouts.amx.architecture import Architecture, unsupported_model
from weighbridge.formats.layouts.amx.parameters import EMBEDDING, Parameter
from weighbridge.formats.layouts.amx.views import CheckedCopies
from weighbridge.formats.layouts.unclaimed import Unclaimed

# SGLang's loader skips these buffers, and refuses all other tensors that it has no place for.
_RECOMPUTED = re.compile(r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)")


class SavedForm(BaseModel, frozen=True):
    """This records how the source was saved, so that it can be given back the same way."""

    embedding_names: tuple[str, ...] = (EMBEDDING,)
    has_stacked_experts: bool = False


@dataclass(frozen=True)
class Members:
    tensors: Mapping[str, Tensor]
    """The keys are members' names. Each tensor has the name of the source's that holds it."""

    saved_form: SavedForm
    dropped: list[Tensor]


def find_members(
    source: Checkpoint, model: Architecture, parameters: Sequence[Parameter]
) -> Members:
    def misfit(code: ErrorCode, wanted: str, found: str) -> CheckpointError:
        problem = f"{CONFIG_NAME} calls for {wanted}, and {source.uri} {found}"
        return CheckpointError(code, f"{problem}; check that the two belong together")

    left = Unclaimed(source.tensors, lambda n: misfit(ErrorCode.MISSING_TENSOR, n, "lacks it"))

    def take(name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = left.take(name)
        if tensor.shape != shape or not tensor.is_float:
            found = f"holds {tensor.dtype} {tensor.shape}"
            raise misfit(ErrorCode.WRONG_SHAPE, f"{name} as floats {shape}", found)
        return tensor

    tensors: dict[str, Tensor] = {}
    tied = tuple(name for name in (EMBEDDING, HEAD) if model.is_tied and name in left)
    if tied:
        tensors[EMBEDDING] = CheckedCopies(
            [take(name, (model.vocabulary, model.hidden)) for name in tied],
            f"{source.uri}: {HEAD} differs from {EMBEDDING}, and SGLang would keep only one; set "
            f"`tie_word_embeddings` to false in {CONFIG_NAME}",
        )
    is_stacked = any(parameter.stack in left for parameter in parameters)
    for parameter in parameters:
        members = parameter.members
        if is_stacked and parameter.stack:
            stack = take(parameter.stack, parameter.stack_shape)
            matrices = matrices_of(RowRange(stack.name, (len(members), *members[0].shape), stack))
            tensors |= zip((member.name for member in members), matrices, strict=True)
        tensors |= {m.name: take(m.name, m.shape) for m in members if m.name not in tensors}
    for name in left:
        if not _RECOMPUTED.fullmatch(name):
            raise unsupported_model(source, f"SGLang's {model.sglang_class.name} has no {name}")
    form = SavedForm(embedding_names=tied or (EMBEDDING,), has_stacked_experts=is_stacked)
    return Members(tensors, form, list(left.values()))


def as_saved(
    members: Mapping[str, Tensor], parameters: Sequence[Parameter], form: SavedForm
) -> dict[str, Tensor]:
    tensors = dict(members)
    embedding = tensors.pop(EMBEDDING)
    for parameter in parameters:
        if form.has_stacked_experts and parameter.stack:
            matrices = [tensors.pop(member.name) for member in parameter.members]
            tensors[parameter.stack] = stacked(parameter.stack, parameter.stack_shape, matrices)
    copies = {name: RowRange(name, embedding.shape, embedding) for name in form.embedding_names}
    return copies | tensors
