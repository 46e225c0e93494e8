"""What a family of diffusion transformers declares, and what their configs share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from weighbridge.checkpoint import Config
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.rules import Rule

_PUBLISHED_HEAD = 128


@dataclass(frozen=True)
class Stack:
    """Numbered blocks. Their count becomes the size of this `stored` name."""

    stored: str
    name: str
    rules: Sequence[Rule]


@dataclass(frozen=True)
class DiffusionFamily:
    class_name: str
    marks: Sequence[str]
    """Tensors that tell it from other families: the architecture's name does not."""

    outside: Sequence[Rule]
    stacks: Sequence[Stack]
    config: Callable[[Facts], Config]
    ignored: Sequence[str] = ()
    """Tensors that diffusers' model has no use for."""


def equal_parts(*names: str) -> dict[str, str]:
    return dict.fromkeys(names, "hidden")


def head_count(facts: Facts) -> int:
    heads, rest = divmod(facts.sizes["hidden"], facts.sizes["head"])
    if rest:
        facts.unsettled.append("its width is no multiple of the size of a head")
    return heads


def rope_axes(facts: Facts, key: str, published: list[int]) -> Config:
    """No shape shows how a head is shared between time, height and width."""
    if facts.sizes["head"] == _PUBLISHED_HEAD:
        return facts.usual(**{key: published})
    facts.unsettled.append(f"no shape gives {key}, and no published model has heads of this size")
    return {}
