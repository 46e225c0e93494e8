"""What all quantizing targets share: linear layers are encoded, and the rest is kept."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from weighbridge.checkpoint import CONFIG_NAME, Checkpoint, Tensor
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.contract.job import Action
from weighbridge.contract.targets import Fp8Target, RoundingTarget
from weighbridge.families.catalog import family_name, family_of
from weighbridge.families.drafts import draft_tensors
from weighbridge.families.experts import expert_stack_of
from weighbridge.families.fusion import fused_groups, fusion_key
from weighbridge.families.parallelism import tensor_parallel_sizes
from weighbridge.families.roles import Role, is_indexer_key, role_of
from weighbridge.families.selection import select_weights
from weighbridge.formats.containers.safetensors.writer import shard_checkpoint
from weighbridge.formats.layouts.exclusions import exclusions_of
from weighbridge.formats.layouts.layout import Outline, WritableLayout
from weighbridge.formats.schemes.scheme import Scheme
from weighbridge.storage.storable import storable
from weighbridge.writing.blueprint import Blueprint, Fate, Quantized
from weighbridge.writing.stored import (
    PlannedTensor,
    StoredTensor,
    fate,
    plain_dtype,
    plain_fate,
    plan_tensors,
)
from weighbridge_kernels.dtypes import DType

S = TypeVar("S", bound=Scheme)
S_co = TypeVar("S_co", bound=Scheme, covariant=True)


class Assignment(Protocol[S_co]):
    """An assignment gives each tensor of a source its scheme, or the reason why it is kept."""

    @property
    def kept(self) -> Mapping[str, str]: ...

    def scheme_of(self, weight: Tensor) -> S_co: ...


@dataclass(frozen=True)
class Uniform(Generic[S]):
    scheme: S
    kept: Mapping[str, str]

    def scheme_of(self, weight: Tensor) -> S:
        return self.scheme


def kept_tensors(
    source: Checkpoint, target: RoundingTarget, layout: WritableLayout[S]
) -> dict[str, str]:
    """Returns the reason for each tensor that is no linear layer, or that the request skips."""
    if source.config is None:
        raise CheckpointError(
            ErrorCode.MISSING_CONFIG,
            f"{source.uri} has no {CONFIG_NAME}, and no runtime loads quantized weights without "
            "one; set `config_from` to a folder that holds it",
        )
    kept = select_weights(source, target.skip, target.quantize_lm_head, layout.quantizes_head)
    if not isinstance(target, Fp8Target):
        kept = dict.fromkeys(filter(is_indexer_key, source.tensors), Role.UNSCALED.value) | kept
    return kept


def selection(
    source: Checkpoint, target: RoundingTarget, layout: WritableLayout[S], scheme: S
) -> tuple[dict[str, str], list[Tensor]]:
    """Returns the reason for each tensor that stays as it is, and the weights to be written.

    In a source whose codes can be copied, layers that its maker left unquantized stay so.
    """
    kept = kept_tensors(source, target, layout)
    weights = [tensor for name, tensor in source.tensors.items() if name not in kept]
    if not any(map(scheme.copies, weights)):
        return kept, weights

    def fused_into(weight: Tensor) -> object:
        return expert_stack_of(weight.name) or fusion_key(weight)

    quantized = {fused_into(weight) for weight in weights if weight.encoding.quantized}
    plain = [weight.name for weight in weights if fused_into(weight) not in quantized]
    if target.quantize_lm_head:
        plain = [name for name in plain if role_of(source.tensors[name]) is not Role.HEAD]
    kept |= dict.fromkeys(plain, "a layer that the quantized source leaves unquantized")
    return kept, [weight for weight in weights if weight.name not in kept]


def design_quantized(
    source: Checkpoint,
    target: RoundingTarget,
    layout: WritableLayout[S],
    assignment: Assignment[S],
    group_sizes: Sequence[int] | None = None,
) -> Blueprint:
    """Shards are cut as if the source's fused groups had `group_sizes`, where those are given."""
    outline = outline_of(source, assignment)
    groups, fates = store_groups(source, layout, assignment, outline.scheme)
    files, index = shard_checkpoint(source, groups, target.max_shard_size, sizes=group_sizes)
    declared = layout.declare(outline)
    allowed = [tensor_parallel_sizes(source, own, scheme.block) for scheme, own in outline.schemes]
    known = [set(each) for each in allowed if each is not None]
    sizes = sorted(set.intersection(*known)) if known else None
    quantized: dict[str, Quantized] = {}
    roundable: dict[str, Scheme] = {}
    for scheme, own in outline.schemes:
        stored_as = Quantized(scheme.name, scheme.activations)
        quantized |= dict.fromkeys((weight.name for weight in own), stored_as)
        if target.rounding != "nearest":
            roundable |= {weight.name: scheme for weight in own if not scheme.copies(weight)}
    return Blueprint(
        files=files,
        config={
            **(source.config or {}),
            **layout.settings(source),
            "quantization_config": declared,
        },
        fates=fates,
        small_files=layout.small_files(declared) | index,
        format=layout.method,
        findings=[*_family_notes(source), *_lost_sizes(outline, sizes)],
        tensor_parallel_sizes=sizes,
        quantized=quantized,
        roundable=roundable,
    )


def store_groups(
    source: Checkpoint, layout: WritableLayout[S], assignment: Assignment[S], main_scheme: S
) -> tuple[list[list[PlannedTensor]], list[Fate]]:
    """Plans what is stored for each of the source's fused groups."""
    groups, fates, drafts = [], [], draft_tensors(source)
    for group in fused_groups(source.tensors.values()):
        stored = []
        taken = [tensor for tensor in group if tensor.name not in assignment.kept]
        for tensor in group:
            if reason := assignment.kept.get(tensor.name):
                scheme, dtype = main_scheme, plain_dtype(tensor, source)
                stored += plan_tensors(_store_kept, layout, tensor, dtype)
                fates.append(plain_fate(tensor, dtype, reason))
            else:
                scheme = assignment.scheme_of(tensor)
                stored += plan_tensors(_store_quantized, layout, scheme, tensor, taken)
                action = Action.PACK if scheme.keeps(tensor) else Action.QUANTIZE
                fates.append(fate(tensor, action, Role.LINEAR.value))
            # A draft layer's cache is never measured, and vLLM has no place for its scales.
            if tensor.name not in drafts:
                stored += plan_tensors(_store_beside, layout, scheme, tensor)
        groups.append(stored)
    return groups, fates


def outline_of(source: Checkpoint, assignment: Assignment[S]) -> Outline[S]:
    groups = fused_groups(source.tensors.values())
    weights = [each for group in groups for each in group if each.name not in assignment.kept]
    by_scheme: dict[S, list[Tensor]] = {}
    for weight in weights:
        by_scheme.setdefault(assignment.scheme_of(weight), []).append(weight)
    # The one with the largest blocks comes first, as it limits how ranks split the model.
    schemes = sorted(by_scheme.items(), key=lambda item: item[0].block, reverse=True)
    return Outline(source, schemes, weights, exclusions_of(source, assignment.kept))


@storable
def _store_kept(layout: WritableLayout[S], tensor: Tensor, dtype: DType) -> list[StoredTensor]:
    return layout.store_kept(tensor, dtype)


@storable
def _store_quantized(
    layout: WritableLayout[S], scheme: S, weight: Tensor, group: Sequence[Tensor]
) -> list[StoredTensor]:
    return layout.store(weight, group, scheme)


@storable
def _store_beside(layout: WritableLayout[S], scheme: S, tensor: Tensor) -> list[StoredTensor]:
    return layout.store_beside(tensor, scheme)


def _family_notes(source: Checkpoint) -> Iterator[Finding]:
    if not family_of(source).kind:
        message = (
            f"The family {family_name(source)!r} is not known, so its linear layers were told by "
            "general rules; read the plan's tensors, and `skip` any that is no linear layer."
        )
        yield finding("warn", FindingCode.UNKNOWN_FAMILY, message)


def _lost_sizes(outline: Outline[Scheme], sizes: list[int] | None) -> Iterator[Finding]:
    unbound = sizes and tensor_parallel_sizes(outline.source, outline.weights, (1, 1))
    if sizes and (lost := [size for size in unbound or () if size not in sizes]):
        message = (
            f"This loads at tensor-parallel sizes {sizes}. Sizes {lost} would split a block of "
            f"scales; for them, {outline.scheme.finer_split}."
        )
        yield finding("info", FindingCode.TENSOR_PARALLEL_LIMIT, message)
