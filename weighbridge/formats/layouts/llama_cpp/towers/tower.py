"""Defines a kind of tower, and the settings that all kinds share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from weighbridge.checkpoint import Config
from weighbridge.formats.containers.gguf.metadata import short_float
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.rules import Renamer, Rule


class Whole(NamedTuple):
    """This is the family that a tower and a language model make up."""

    model_type: str
    class_name: str
    body: str = "model.language_model."
    """This takes the place of `model.` in the language model's names."""
    head: str = "lm_head."
    text_type: str | None = None
    """The language model has this `model_type` within the whole, if that is another."""


@dataclass(frozen=True)
class Tower:
    wholes: Mapping[str, Whole]
    """The tower goes with the language models of these architectures."""
    layer: Sequence[Rule]
    outside: Sequence[Rule]
    layers_name: str
    config: Callable[[Facts], Config]
    """Returns the whole model's settings, but for those of the language model and of tokens."""
    processor: Callable[[Facts], Config]
    tokens: Mapping[str, str]
    """Each of these settings is the id of a token."""
    prepare: Callable[[Renamer, Facts], None] | None = None
    """Joins tensors that the converter split, and claims those for which there is no rule."""
    interleaves_positions: bool = False
    """If the language model has three kinds of position, they alternate or follow each other."""


def vision_sizes(facts: Facts) -> Config:
    return {
        "hidden_size": facts.sizes["hidden"],
        "intermediate_size": facts.sizes["ffn"],
        "num_hidden_layers": facts.sizes["layers"],
        "num_attention_heads": facts.sizes["heads"],
        "patch_size": facts.sizes["patch"],
    }


def normalization(facts: Facts) -> Config:
    lists = {key: facts.metadata.numbers(f"vision.{key}", 3) for key in ("image_mean", "image_std")}
    return {key: list(map(short_float, values)) for key, values in lists.items()}
