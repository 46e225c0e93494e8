"""Experts that are stacked in 3-D tensors, seen as one linear layer each."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.checkpoint.views import RowRange, Transposed, matrices_of
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.families.catalog import family_name, text_family_of
from weighbridge.families.class_facts import facts_of
from weighbridge.families.roles import name_in_tower

GATE_UP, DOWN = "gate_up_proj", "down_proj"
_EXPERT = re.compile(r"(?P<stack>.*\.experts)\.(?P<number>\d+)\.")
_STACKED = re.compile(r"expert|moe\.|(in|out)put_linear|(up|down)_proj")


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


def unstack_experts(checkpoint: Checkpoint) -> Checkpoint:
    """Stacks that cannot be split with certainty are left for `require_unstacked` to refuse."""
    naming = EXPERT_NAMES.get(text_family_of(checkpoint).experts or "")
    if naming is None:
        return checkpoint
    split: dict[str, list[Tensor]] = {}
    for name, gate_up in checkpoint.tensors.items():
        if name.endswith(f".experts.{GATE_UP}") and not name_in_tower(name):
            stack = name.removesuffix(f".{GATE_UP}")
            down = checkpoint.tensors.get(f"{stack}.{DOWN}")
            if down and (layers := list(_split(stack, gate_up, down, naming))):
                split |= {name: layers, down.name: []}
    if not split:
        return checkpoint
    tensors = (part for name, t in checkpoint.tensors.items() for part in split.get(name, [t]))
    renamed = (_renamed(tensor, naming) for tensor in tensors)
    return replace(checkpoint, tensors={tensor.name: tensor for tensor in renamed})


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


def _split(stack: str, gate_up: Tensor, down: Tensor, naming: ExpertNames) -> Iterator[Tensor]:
    if (transposed := are_transposed(gate_up, down)) is None:
        return
    hidden, width = down.shape[:0:-1] if transposed else down.shape[1:]
    pairs = zip(matrices_of(gate_up), matrices_of(down), strict=True)
    for expert, pair in enumerate(pairs):
        both, last = map(Transposed, pair) if transposed else pair
        yield RowRange(f"{stack}.{expert}.{naming.gate}.weight", (width, hidden), both)
        yield RowRange(f"{stack}.{expert}.{naming.up}.weight", (width, hidden), both, width)
        yield RowRange(f"{stack}.{expert}.{naming.down}.weight", (hidden, width), last)


def _renamed(tensor: Tensor, naming: ExpertNames) -> Tensor:
    name = tensor.name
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
    def shape(self) -> tuple[int, int, int]:
        rows, cols = sum(part.rows for part in self.experts[0]), self.experts[0][0].cols
        return (len(self.experts), *((cols, rows) if self.is_transposed else (rows, cols)))


def stacks_for_loading(checkpoint: Checkpoint) -> dict[str, Stack]:
    """Returns single experts as stacks, for the classes that take them in no other form."""
    tensors, family = checkpoint.tensors, text_family_of(checkpoint)
    stacks: dict[str, Stack] = {}
    facts = facts_of(checkpoint)
    for stack in {stack for name in tensors if (stack := expert_stack_of(name))}:
        first = f"{stack}.0.gate_proj.weight"
        is_unjoined = (
            facts
            and facts.knows(f"{stack}.{GATE_UP}")
            and not facts.joined(facts.loaded_name(first))
        )
        if not is_unjoined and not family.loads_only_stacks:
            continue
        for expert in itertools.count():
            names = [f"{stack}.{expert}.{part}_proj.weight" for part in ("gate", "up", "down")]
            if not all(name in tensors for name in names):
                break
            gate, up, down = (tensors[name] for name in names)
            for name, parts in ((GATE_UP, [gate, up]), (DOWN, [down])):
                empty = Stack([], family.has_transposed_stacks)
                stacks.setdefault(f"{stack}.{name}", empty).experts.append(parts)
    return stacks
