"""Defines a family of diffusion transformers, and the settings that their configs share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from weighbridge.checkpoint import Config
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.rules import Rule

_PUBLISHED_HEAD = 128


@dataclass(frozen=True)
class DiffusionFamily:
    class_name: str
    marks: Sequence[str]
    """These tensors tell the family from others, which the architecture's name does not."""
    outside: Sequence[Rule]
    blocks: Mapping[str, Sequence[Rule]]
    """Each list of numbered blocks has its rules. Its length becomes a size of the same name."""
    config: Callable[[Facts], Config]
    renamed: Mapping[str, str] = field(default_factory=dict)
    """diffusers has other names for these lists of blocks."""
    ignored: Sequence[str] = ()
    """diffusers' model has no use for these tensors."""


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
