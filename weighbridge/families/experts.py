"""Experts that are stacked in 3-D tensors, seen as one linear layer each."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.checkpoint.views import RowRange, Transposed, matrices_of
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.families.catalog import family_of, text_family_of
from weighbridge.families.class_facts import facts_of
from weighbridge.families.roles import from_tower_on

_GATE_UP, _DOWN = "gate_up_proj", "down_proj"
_EXPERT = re.compile(r"(?P<stack>.*\.experts)\.(?P<number>\d+)\.")
_STACKED = re.compile(r"expert|moe\.|(in|out)put_linear|(up|down)_proj")


@dataclass(frozen=True)
class _Naming:
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    renames: tuple[tuple[str, str], ...] = ()
    """From the names that come with stacks to those that runtimes expect beside single experts."""


_MIXTRAL = _Naming(
    "w1", "w3", "w2", ((".mlp.router.", ".mlp.gate."), (".mlp.", ".block_sparse_moe."))
)
_USUAL = """
    afmoe axk1 axk2 bailing_hybrid beam cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32
    dots1 dots3_note dots3_note_text ernie4_5_moe exaone_moe flex_olmo flint glm4_moe glm4_moe_lite
    glm_moe_dsa hunyuan_v1_moe hy_v3 jamba kolibri1 kolibri1_1 laguna mellum mimo_v2_flash
    minicpm5_moe olmoe param2moe qwen2_moe qwen3_5_moe_text qwen3_moe qwen3_next qwen4_moe_text
    sarvam_mla sarvam_moe solar_open
"""
# transformers has no rule that joins these families' experts while it loads them.
LOADED_AS_STACKS = frozenset({"llama4_text", "qwen3_vl_moe_text"})
# In all of these a stack holds an expert's gate, then its up projection. Others interleave them.
_NAMINGS = {
    **dict.fromkeys([*_USUAL.split(), *LOADED_AS_STACKS], _Naming()),
    **dict.fromkeys(("minimax", "minimax_m2", "mixtral", "phimoe"), _MIXTRAL),
    "lfm2_moe": _Naming("w1", "w3", "w2"),
}


def expert_stack_of(name: str) -> str | None:
    """For a part of one expert, the module that holds it and its peers."""
    found = _EXPERT.match(name)
    return found["stack"] if found else None


def unstack_experts(checkpoint: Checkpoint) -> Checkpoint:
    """Stacks that cannot be split with certainty are left for `require_unstacked` to refuse."""
    naming = _NAMINGS.get(text_family_of(checkpoint))
    if naming is None:
        return checkpoint
    split: dict[str, list[Tensor]] = {}
    for name, gate_up in checkpoint.tensors.items():
        if name.endswith(f".experts.{_GATE_UP}") and not from_tower_on(name):
            stack = name.removesuffix(f".{_GATE_UP}")
            down = checkpoint.tensors.get(f"{stack}.{_DOWN}")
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


def _split(stack: str, gate_up: Tensor, down: Tensor, naming: _Naming) -> Iterator[Tensor]:
    if len(down.shape) != 3:
        return
    # Only one of the two orientations can fit both shapes.
    count, hidden, width = down.shape
    transposed = gate_up.shape != (count, 2 * width, hidden)
    if transposed:
        hidden, width = width, hidden
        if gate_up.shape != (count, hidden, 2 * width):
            return

    pairs = zip(matrices_of(gate_up), matrices_of(down), strict=True)
    for expert, pair in enumerate(pairs):
        both, last = map(Transposed, pair) if transposed else pair
        yield RowRange(f"{stack}.{expert}.{naming.gate}.weight", (width, hidden), both)
        yield RowRange(f"{stack}.{expert}.{naming.up}.weight", (width, hidden), both, width)
        yield RowRange(f"{stack}.{expert}.{naming.down}.weight", (hidden, width), last)


def _renamed(tensor: Tensor, naming: _Naming) -> Tensor:
    name = tensor.name
    for old, new in naming.renames:
        name = name.replace(old, new)
    return tensor if name == tensor.name else RowRange(name, tensor.shape, tensor)


def require_unstacked(checkpoint: Checkpoint) -> None:
    for name, tensor in checkpoint.tensors.items():
        if len(tensor.shape) == 3 and _STACKED.search(name) and not from_tower_on(name):
            raise CheckpointError(
                ErrorCode.UNSUPPORTED_FAMILY,
                f"{name} stacks the experts of a {family_of(checkpoint)} model in a way that "
                "cannot be written expert by expert; save the model with one tensor per expert "
                "if its library can, or use the `torch` target",
            )


@dataclass(frozen=True)
class Stack:
    experts: list[list[Tensor]]
    """Each expert's layers, whose rows follow one another."""

    is_transposed: bool
    """Whether the class wants each expert as [in, out]."""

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
            and facts.knows(f"{stack}.{_GATE_UP}")
            and not facts.joined(facts.loaded_name(first))
        )
        if not is_unjoined and family not in LOADED_AS_STACKS:
            continue
        for expert in itertools.count():
            names = [f"{stack}.{expert}.{part}_proj.weight" for part in ("gate", "up", "down")]
            if not all(name in tensors for name in names):
                break
            gate, up, down = (tensors[name] for name in names)
            for name, parts in ((_GATE_UP, [gate, up]), (_DOWN, [down])):
                empty = Stack([], is_transposed=family == "llama4_text")
                stacks.setdefault(f"{stack}.{name}", empty).experts.append(parts)
    return stacks
