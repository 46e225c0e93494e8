"""Experts that are stacked in 3-D tensors, seen as one linear layer each, and the way back."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.checkpoint.views import (
    Concatenated,
    RowRange,
    matrices_of,
    some_rows,
    stacked,
    transposed,
)
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.families.catalog import family_name, text_family_name, text_family_of
from weighbridge.families.class_facts import facts_of, facts_of_family
from weighbridge.families.roles import name_in_tower, without_prefix

GATE_UP, DOWN = "gate_up_proj", "down_proj"
_EXPERT = re.compile(r"(?P<stack>.*\.experts)\.(?P<number>\d+)\.")
_STACKED = re.compile(r"expert|moe\.|(in|out)put_linear|(up|down)_proj")

Stacking = Mapping[str, tuple[str, ...]]
"""A stacking names a block's stacks, the down last, each with the layers whose rows it holds."""

_STACKINGS: tuple[Stacking, ...] = (
    {"experts.gate_up_proj": ("gate_proj", "up_proj"), "experts.down_proj": (DOWN,)},
    {"experts.up_proj": ("up_proj",), "experts.down_proj": (DOWN,)},
    {
        "gate_proj.weight": ("gate_proj",),
        "up_proj.weight": ("up_proj",),
        "down_proj.weight": (DOWN,),
    },
    {"input_linear.weight": ("gate_proj", "up_proj"), "output_linear.weight": (DOWN,)},
)
# Where the rows of gate and up alternate, runtimes take the two as one layer.
ALTERNATING: Stacking = {"experts.gate_up_proj": (GATE_UP,), "experts.down_proj": (DOWN,)}


class ExpertNames(NamedTuple):
    gate: str
    up: str
    down: str
    renames: tuple[tuple[str, str], ...] = ()
    """These lead from the names beside stacks to those that runtimes expect beside experts."""


EXPERT_NAMES = {
    "usual": ExpertNames("gate_proj", "up_proj", "down_proj"),
    "numbered": ExpertNames("w1", "w3", "w2"),
    "mixtral": ExpertNames(
        "w1", "w3", "w2", ((".mlp.router.", ".mlp.gate."), (".mlp.", ".block_sparse_moe."))
    ),
}


def expert_stack_of(name: str) -> str | None:
    """Returns the module that holds an expert and its peers, or None outside an expert."""
    found = _EXPERT.match(name)
    return found["stack"] if found else None


class Form(NamedTuple):
    """A form says how a class holds its experts."""

    stackings: tuple[Stacking, ...]
    is_transposed: bool
    is_declared: bool
    """The class itself says so, and not only the catalog."""


def class_form(checkpoint: Checkpoint) -> Form | None:
    """Returns None if neither the class nor the catalog tells, as shapes cannot."""
    if (family := text_family_of(checkpoint)).experts:
        return Form(_STACKINGS, family.has_transposed_stacks, False)
    facts = facts_of_family(text_family_name(checkpoint)) or facts_of(checkpoint)
    if not facts or not facts.stacks:
        return None
    stackings = _STACKINGS if facts.stacks["is_concatenated"] else (ALTERNATING,)
    return Form(stackings, facts.stacks["is_transposed"], True)


def unstack_experts(checkpoint: Checkpoint) -> Checkpoint:
    """Stacks that cannot be split with certainty are left for `require_unstacked` to refuse."""
    stacks = {
        name: tensor
        for name, tensor in checkpoint.tensors.items()
        if len(tensor.shape) == 3 and not name_in_tower(name)
    }
    if not stacks or (form := class_form(checkpoint)) is None:
        return checkpoint
    split: dict[str, list[Tensor]] = {}
    for stacking, name in itertools.product(form.stackings, stacks):
        if name.endswith(f".{(first := next(iter(stacking)))}"):
            split |= _split(checkpoint, form, stacking, name.removesuffix(first))
    if not split:
        return checkpoint
    naming = _naming_of(checkpoint, next(iter(split.values()))[0].name)
    tensors, dtypes, wide = {}, {}, checkpoint.original_dtypes
    for name, tensor in checkpoint.tensors.items():
        for part in (_renamed(each, naming) for each in split.get(name, [tensor])):
            tensors[part.name] = part
            if dtype := wide.get(name if name not in split else _stored_name(part)):
                dtypes[part.name] = dtype
    return replace(checkpoint, tensors=tensors, original_dtypes=dtypes)


def _stored_name(part: Tensor) -> str:
    """Returns the name of the checkpoint's tensor that a single expert was cut from."""
    while isinstance(part, RowRange) and expert_stack_of(part.name):
        part = part.whole
    return part.name


def stacked_alike(first: Checkpoint, second: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """If only one of them has its experts one by one, the other's stacks are split."""
    if len({any(map(expert_stack_of, each.tensors)) for each in (first, second)}) == 1:
        return first, second
    return unstack_experts(first), unstack_experts(second)


def are_transposed(gate_up: Tensor, down: Tensor) -> bool | None:
    """Returns whether two stacks hold each expert as [in, out], or None if they fit neither way."""
    if len(down.shape) != 3:
        return None
    count, rows, cols = down.shape
    if gate_up.shape == (count, 2 * cols, rows):
        return False
    return True if gate_up.shape == (count, cols, 2 * rows) else None


def _split(
    checkpoint: Checkpoint, form: Form, stacking: Stacking, block: str
) -> dict[str, list[Tensor]]:
    """Returns what takes the place of each of a block's stacks and of their biases."""
    found = _stacks_of(checkpoint, stacking, block)
    if not found or (is_transposed := _orientation(checkpoint, form, stacking, found)) is None:
        return {}
    biases = [checkpoint.tensors.get(f"{stack.name}_bias") for stack in found]
    matrices = [matrices_of(stack) for stack in found]
    layers: list[Tensor] = []
    of_biases: dict[str, list[Tensor]] = {bias.name: [] for bias in biases if bias}
    for expert in range(found[0].shape[0]):
        for names, own, bias in zip(stacking.values(), matrices, biases, strict=True):
            matrix = transposed(own[expert]) if is_transposed else own[expert]
            if bias and (len(names) > 1 or bias.shape != (len(own), matrix.rows)):
                return {}
            rows = matrix.rows // len(names)
            for place, name in enumerate(names):
                layer = f"{block}experts.{expert}.{name}"
                layers.append(some_rows(f"{layer}.weight", matrix, place * rows, rows))
                if bias:
                    of_biases[bias.name].append(RowRange(f"{layer}.bias", (rows,), bias, expert))
    return {found[0].name: layers} | {each.name: [] for each in found[1:]} | of_biases


def _stacks_of(checkpoint: Checkpoint, stacking: Stacking, block: str) -> list[Tensor]:
    """Returns all of the stacking's stacks in the block, or none."""
    found = (checkpoint.tensors.get(block + name) for name in stacking)
    stacks = [each for each in found if each and len(each.shape) == 3 and 0 not in each.shape]
    return stacks if len(stacks) == len(stacking) else []


def is_stored_transposed(checkpoint: Checkpoint, stack: Tensor) -> bool | None:
    """Returns whether a stack holds each expert as [in, out], or None if that is not known."""
    form = class_form(checkpoint)
    for stacking in form.stackings if form else ():
        for block in (stack.name.removesuffix(n) for n in stacking if stack.name.endswith(n)):
            if form and (stacks := _stacks_of(checkpoint, stacking, block)):
                return _orientation(checkpoint, form, stacking, stacks)
    return None


def _orientation(
    checkpoint: Checkpoint, form: Form, stacking: Stacking, stacks: list[Tensor]
) -> bool | None:
    """Returns whether the stacks hold each expert as [in, out], or None if they fit neither way."""
    *inputs, down = stacks
    count, rows, cols = down.shape
    if next(iter(stacking.values())) in (("gate_proj", "up_proj"), (GATE_UP,)):
        return are_transposed(inputs[0], down)
    if any(stack.shape != (count, cols, rows) for stack in inputs):
        return None
    # These would fit either way. Unless the model's width tells, they lie as its class has them.
    hidden = checkpoint.setting("hidden_size")
    return cols == hidden if (rows == hidden) != (cols == hidden) else form.is_transposed


def _naming_of(checkpoint: Checkpoint, example: str) -> ExpertNames:
    """Returns the catalog's names, or else those that the class joins, or else the usual ones."""
    if named := text_family_of(checkpoint).experts:
        return EXPERT_NAMES[named]
    facts, numbered = facts_of(checkpoint), f"{expert_stack_of(example)}.0.w1.weight"
    return EXPERT_NAMES["numbered" if facts and facts.joined(facts.renamed(numbered)) else "usual"]


def _renamed(tensor: Tensor, naming: ExpertNames) -> Tensor:
    name = tensor.name
    if expert_stack_of(name):
        for usual, own in zip(EXPERT_NAMES["usual"][:3], naming[:3], strict=True):
            name = name.replace(f".{usual}.", f".{own}.")
    for old, new in naming.renames:
        name = name.replace(old, new)
    return tensor if name == tensor.name else RowRange(name, tensor.shape, tensor)


def require_unstacked(checkpoint: Checkpoint) -> None:
    for name, tensor in checkpoint.tensors.items():
        if len(tensor.shape) == 3 and _STACKED.search(name) and not name_in_tower(name):
            raise CheckpointError(
                ErrorCode.UNSUPPORTED_FAMILY,
                f"{name} stacks the experts of a {family_name(checkpoint)} model in a way that "
                "cannot be written expert by expert; save the model with one tensor per expert "
                "if its library can, or use the `torch` target",
            )


@dataclass(frozen=True)
class Stack:
    experts: list[list[Tensor]]
    """The rows of each expert's layers follow one another."""

    is_transposed: bool
    """The class wants each expert as [in, out]."""

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.experts[0]
        if len(first[0].shape) == 1:
            return len(self.experts), first[0].cols
        rows, cols = sum(part.rows for part in first), first[0].cols
        return (len(self.experts), *((cols, rows) if self.is_transposed else (rows, cols)))


def stacks_for_loading(checkpoint: Checkpoint) -> dict[str, Stack]:
    """Returns single experts as stacks, for the classes that take them in no other form."""
    modules = dict.fromkeys(filter(None, map(expert_stack_of, checkpoint.tensors)))
    if not modules or (form := class_form(checkpoint)) is None:
        return {}
    stacks: dict[str, Stack] = {}
    for module in modules:
        block = module.removesuffix("experts")
        fitting = (each for each in form.stackings if _takes_only(checkpoint, each, block))
        if stacking := next(fitting, None):
            stacks |= restacked(checkpoint, stacking, block, form.is_transposed)
    return stacks


def stack_experts(checkpoint: Checkpoint) -> Checkpoint:
    """Joins single experts where the class takes them in no other form."""
    tensors = dict(checkpoint.tensors)
    for name, stack in stacks_for_loading(checkpoint).items():
        joined = [Concatenated(name, own) if own[1:] else own[0] for own in stack.experts]
        matrices = list(map(transposed, joined)) if stack.is_transposed else joined
        tensors[name] = stacked(name, stack.shape, matrices)
        for part in itertools.chain(*stack.experts):
            del tensors[part.name]
    return replace(checkpoint, tensors=tensors)


def _takes_only(checkpoint: Checkpoint, stacking: Stacking, block: str) -> bool:
    """Returns whether the class wants the block's single experts in these stacks."""
    singles = [f"{block}experts.0.{layer}.weight" for own in stacking.values() for layer in own]
    if not all(name in checkpoint.tensors for name in singles):
        return False
    if text_family_of(checkpoint).loads_only_stacks:
        return True
    # A wrapper's facts are of its default language model, and this may be another.
    inner = f"model.{without_prefix(block)}"
    classes = (facts_of(checkpoint), block), (facts_of_family(text_family_name(checkpoint)), inner)
    for facts, prefix in classes:
        if facts and all(facts.knows(prefix + name) for name in stacking):
            return not facts.joined(facts.loaded_name(singles[0].replace(block, prefix)))
    return False


def restacked(
    checkpoint: Checkpoint, stacking: Stacking, block: str, is_transposed: bool
) -> dict[str, Stack]:
    """Returns a block's single experts, and any biases of theirs, in the stacking's stacks."""

    def experts(layers: tuple[str, ...], parameter: str) -> Iterator[list[Tensor]]:
        for expert in itertools.count():
            names = [f"{block}experts.{expert}.{layer}.{parameter}" for layer in layers]
            if not all(name in checkpoint.tensors for name in names):
                return
            yield [checkpoint.tensors[name] for name in names]

    stacks = {}
    for name, layers in stacking.items():
        stacks[block + name] = Stack(list(experts(layers, "weight")), is_transposed)
        if biases := list(experts(layers, "bias")):
            stacks[f"{block}{name}_bias"] = Stack(biases, False)
    return stacks
