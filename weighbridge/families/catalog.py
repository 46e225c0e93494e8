"""What is known of each model family, and how a checkpoint's config names its own."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Literal

from weighbridge.checkpoint import Checkpoint


@dataclass(frozen=True)
class Family:
    """A family's entry in `catalog.toml`. The defaults are those of a family that has none."""

    kind: Literal["causal", "multimodal", "encoder_decoder", "diffusion"] | None = None
    """A family has a kind once the tests compare its layers with those of its real class."""
    unquantizable: str | None = None
    """Completes "a model whose", to say why no target quantizes it."""
    has_conv1d: bool = False
    experts: Literal["usual", "numbered", "mixtral"] | None = None
    """Names single experts' layers, and says that stacks hold the gate and then the up.

    A family needs this only if its class's facts do not tell, or its runtimes want other names.
    """
    loads_only_stacks: bool = False
    """transformers has no rule that joins this family's single experts."""
    has_transposed_stacks: bool = False
    tied_head: str | None = None
    """Names the head's module, where that is not `lm_head`."""
    keeps_stored_head: bool = False
    """The class ties a head that is not stored, and keeps one that is, whatever the config says."""
    renamed_on_loading: Sequence[str] = ()
    """Holds a part of unquantized layers' names, and what transformers turns it into."""


FAMILIES = {
    name: Family(**entry)
    for entry in tomllib.loads((files(__package__) / "catalog.toml").read_text())["families"]
    for name in entry.pop("names").split()
}
_UNKNOWN = Family()


def family_of(checkpoint: Checkpoint) -> Family:
    return FAMILIES.get(family_name(checkpoint), _UNKNOWN)


def text_family_of(checkpoint: Checkpoint) -> Family:
    return FAMILIES.get(text_family_name(checkpoint), _UNKNOWN)


def is_diffusers(checkpoint: Checkpoint) -> bool:
    marks = ("_class_name", "_diffusers_version")
    return checkpoint.is_diffusers or any(checkpoint.setting(mark) for mark in marks)


def family_name(checkpoint: Checkpoint) -> str:
    """Returns transformers' `model_type`, or the name of diffusers' class."""
    return str(checkpoint.setting("_class_name") or checkpoint.setting("model_type", "unnamed"))


def architecture_of(checkpoint: Checkpoint) -> str | None:
    """Returns the name of the class that saved the checkpoint, if its config has one."""
    config = checkpoint.config or {}
    match config.get("architectures") or [config.get("_class_name")]:
        case [str(name), *_]:
            return name
    return None


def generates_tokens(checkpoint: Checkpoint) -> bool:
    """Returns False only if the config names a class that has no head for the next token."""
    architecture = architecture_of(checkpoint)
    return not architecture or has_token_head(architecture)


def has_token_head(class_name: str) -> bool:
    return any(word in class_name for word in ("CausalLM", "LMHead", "Generation"))


def text_family_name(checkpoint: Checkpoint) -> str:
    """Returns the language model's family, which differs in a model of several parts."""
    for key in ("text_config", "llm_config", "language_config"):
        part = checkpoint.setting(key)
        if isinstance(part, dict) and part.get("model_type"):
            return str(part["model_type"])
    return family_name(checkpoint)
