"""Finds each tensor's counterpart in a checkpoint that another tool named, fused or stacked."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.views import ColumnRange, RowRange
from weighbridge.families.class_facts import ClassFacts
from weighbridge.families.experts import DOWN, EXPERT_NAMES
from weighbridge.families.fusion import FUSIONS

_EXPERT_LAYERS = zip(EXPERT_NAMES["numbered"][:3], EXPERT_NAMES["usual"][:3], strict=True)
_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^((module|_orig_mod|model|transformer|language_model)\.)+", ""),
        (r"\.block_sparse_moe\.", ".mlp."),
        *((rf"(\.experts\.\d+)\.{old}\.", rf"\1.{new}.") for old, new in _EXPERT_LAYERS),
        (r"LayerNorm\.gamma$", "LayerNorm.weight"),
        (r"LayerNorm\.beta$", "LayerNorm.bias"),
    )
]
_FUSIONS = {**FUSIONS, DOWN: (DOWN,)}  # A stack of experts is split like a fused layer.
_FUSED_NAME = re.compile(rf"(.*?)\b({'|'.join(_FUSIONS)})(\.weight|\.bias)?")


@dataclass(frozen=True)
class Matching:
    pairs: list[tuple[Tensor, Tensor]]
    """Each holds the reference's tensor and the candidate's. Their shapes may differ."""

    missing: list[Tensor]
    extra: list[Tensor]


def match_tensors(
    reference: Mapping[str, Tensor], candidate: Mapping[str, Tensor], facts: ClassFacts | None
) -> Matching:
    same: list[tuple[Tensor, Tensor]] = []
    theirs, ours = dict(reference), dict(candidate)
    for rename in (str, facts.loaded_name) if facts else (str,):
        by_new_name = {rename(name): name for name in ours}
        for name in list(theirs):
            if twin := by_new_name.pop(rename(name), None):
                same.append((theirs.pop(name), ours.pop(twin)))
    theirs, ours = (_by_plain_name(each, facts) for each in (theirs, ours))
    theirs, ours = _unfused(theirs, like=ours), _unfused(ours, like=theirs)
    return Matching(
        pairs=same + [(tensor, ours[name]) for name, tensor in theirs.items() if name in ours],
        missing=[tensor for name, tensor in theirs.items() if name not in ours],
        extra=[tensor for name, tensor in ours.items() if name not in theirs],
    )


def _by_plain_name(tensors: Mapping[str, Tensor], facts: ClassFacts | None) -> dict[str, Tensor]:
    plain: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        name = facts.loaded_name(name) if facts and len(tensor.shape) == 3 else name
        for pattern, replacement in _RENAMES:
            name = pattern.sub(replacement, name)
        # Of two tensors with one plain name, the second gets a name that matches nothing.
        plain[f"second {tensor.name}" if name in plain else name] = tensor
    return plain


def _unfused(tensors: dict[str, Tensor], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    split: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        parts = {} if name in like else {part: like.get(part) for part in _part_names(name, tensor)}
        split |= _split(tensor, parts) or {name: tensor}
    return split


def _part_names(name: str, tensor: Tensor) -> Iterator[str]:
    if fused := _FUSED_NAME.fullmatch(name):
        prefix, layer, suffix = fused.groups()
        experts = [f"{n}." for n in range(tensor.shape[0])] if len(tensor.shape) == 3 else [""]
        for expert in experts:
            yield from (f"{prefix}{expert}{part}{suffix or '.weight'}" for part in _FUSIONS[layer])


def _split(whole: Tensor, parts: Mapping[str, Tensor | None]) -> dict[str, Tensor] | None:
    """Returns views of `whole` in the shapes of `parts`, if they are all there and add up to it."""
    found = {name: part for name, part in parts.items() if part and part.shape}
    is_vector = len(whole.shape) == 1
    fit = all(len(p.shape) == 1 if is_vector else p.cols == whole.cols for p in found.values())
    total, *sizes = (each.cols if is_vector else each.rows for each in (whole, *found.values()))
    if len(found) < len(parts) or not fit or sum(sizes) != total:
        return None
    views: dict[str, Tensor] = {}
    first = 0
    for (name, part), size in zip(found.items(), sizes, strict=True):
        label = f"{whole.name} ({part.name})"
        views[name] = (ColumnRange if is_vector else RowRange)(label, part.shape, whole, first)
        first += size
    return views
