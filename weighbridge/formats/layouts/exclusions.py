"""The layers that stay unquantized, as each layout's config has to list them."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from fnmatch import translate

from weighbridge.checkpoint import Checkpoint
from weighbridge.families.catalog import (
    family_name,
    family_of,
    is_diffusers,
    text_family_name,
    text_family_of,
)
from weighbridge.families.class_facts import facts_of
from weighbridge.families.experts import EXPERT_NAMES, expert_stack_of
from weighbridge.families.fusion import FUSIONS, LATENT_LAYERS
from weighbridge.families.roles import (
    Role,
    has_language_model,
    is_matrix,
    module_of,
    name_in_tower,
    role_of,
)

_FROM_LAYER_ON = re.compile(r"\b(layers\.\d+|hyper_connection_mixer)\..*")
_NUMBERED = re.compile(r"\.\d+\.")
_FUSIONS = FUSIONS | {"fused_qkv_a_proj_with_mqa": FUSIONS["fused_qkv_a_proj"]}


@dataclass(frozen=True)
class Exclusions:
    modules: list[str]
    """These have the checkpoint's own names."""

    endings: list[str]
    """A multimodal model's modules end so, whatever prefix a runtime gives its parts."""

    towers: list[str]
    """Nothing in these modules is quantized, under any prefix."""

    has_quantized_head: bool

    def as_names(self) -> list[str]:
        """Returns the list for loaders that compare whole names, or their ends."""
        of_towers = [module for module in self.modules if name_in_tower(module)]
        modules = [*self.modules, *(name for each in of_towers for name in _fused_names(each))]
        inner = filter(None, map(name_in_tower, modules))
        return list(dict.fromkeys([*modules, *inner, *self.towers, *self.endings]))

    def as_expressions(self) -> list[str]:
        towers = [rf"re:(.*\.)?{re.escape(tower)}(\.|$)" for tower in self.towers]
        endings = [rf"re:(.*\.)?{re.escape(ending)}$" for ending in self.endings]
        return [*self.modules, *towers, *endings]

    def as_globs(self) -> list[str]:
        towers = [glob for tower in self.towers for glob in (f"{tower}.*", f"*.{tower}.*")]
        globs = [*self.modules, *towers, *(f"*.{ending}" for ending in self.endings)]
        # SGLang takes an entry that ends in one of these for that layer of every block.
        return [f"{glob}*" if glob.endswith(LATENT_LAYERS) else glob for glob in globs]


def exclusions_of(source: Checkpoint, kept: Collection[str]) -> Exclusions:
    """Returns every module that a runtime could wrongly take for a quantized layer."""
    matrices = [module_of(name) for name in kept if is_matrix(source.tensors[name])]
    modules = with_other_names(source, matrices)
    quantized = [tensor for name, tensor in source.tensors.items() if name not in kept]
    with_head = any(role_of(tensor) is Role.HEAD for tensor in quantized)
    heads = [] if with_head or is_diffusers(source) else [_tied_head(source)]
    # From all names, as a tower's one linear layer may be stored under another name than `weight`.
    towers = {inner.partition(".")[0] for inner in map(name_in_tower, kept) if inner}
    endings = []
    if towers or has_language_model(source):
        outside = [module for module in modules if not name_in_tower(module)]
        endings = [*dict.fromkeys(filter(None, map(_ending, outside))), *heads]
        taken = {_ending(module_of(tensor.name)) for tensor in quantized}
        endings = [ending for ending in endings if ending not in taken]
    return Exclusions(list(dict.fromkeys(modules + heads)), endings, sorted(towers), with_head)


def with_other_names(source: Checkpoint, modules: list[str]) -> list[str]:
    if renamed := family_of(source).renamed_on_loading:  # transformers reads the list after that.
        modules = [*modules, *(module.replace(renamed[0], renamed[1]) for module in modules)]
    return modules + _other_names(source, [each for each in modules if not name_in_tower(each)])


def _other_names(source: Checkpoint, modules: Sequence[str]) -> list[str]:
    """Returns the names under which some runtime looks these layers up."""
    names = [*modules, *(name for module in modules for name in _fused_names(module))]
    in_blocks = [name for name in names if _NUMBERED.search(name)]
    if facts := facts_of(source):
        renamed = [module_of(facts.renamed(f"{name}.weight")) for name in in_blocks]
        names += [*renamed, *(f"{facts.body}.{n}" for n in renamed if n.startswith("layers."))]
    # vLLM leaves this word out of the name of a draft layer's head.
    names += [name.replace(".shared_head.", ".") for name in in_blocks]
    if text_family_name(source) == "gemma4_text":  # SGLang puts its experts in a module `moe`.
        names += [name.replace(".experts", ".moe.experts") for name in in_blocks]
    if text_family_of(source).experts == "mixtral":
        # vLLM's MiniMax calls the experts' module `mlp`, and SGLang's Mixtral drops the prefix.
        names += [name.replace(".block_sparse_moe.", ".mlp.") for name in in_blocks]
        names += [name.removeprefix("model.") for name in in_blocks]
    return list(dict.fromkeys(names))


def _fused_names(module: str) -> list[str]:
    if stack := expert_stack_of(module):
        # SGLang asks for the first expert by these names, whatever the family calls its layers.
        return [stack, *(f"{stack}.0.{layer}" for layer in EXPERT_NAMES["usual"][:3])]
    parent, _, layer = module.rpartition(".")
    return [f"{parent}.{name}" for name, members in _FUSIONS.items() if layer in members]


def all_but(entries: Collection[str]) -> Callable[[Sequence[str]], bool]:
    """Returns a test for modules whose names neither hold an entry between dots, nor match one."""
    listed = set(entries)
    last_words = {entry.rpartition(".")[2] for entry in listed}

    def is_unlisted(module: str) -> bool:
        words = module.split(".")
        stops = [stop for stop, word in enumerate(words, 1) if word in last_words]
        spans = ((start, stop) for stop in stops for start in range(stop))
        return listed.isdisjoint(".".join(words[start:stop]) for start, stop in spans)

    # transformers reads entries as expressions, and people write them with `*` for any part.
    globs = [translate(f"{entry.replace('.*', '*')}*") for entry in listed if "*" in entry]
    matches = re.compile("|".join(globs) or "(?!)").match
    return lambda names: all(is_unlisted(name) and not matches(name) for name in names)


def _tied_head(source: Checkpoint) -> str:
    """A tied head has no tensor, but is a layer all the same."""
    if family_name(source).endswith("encoder-decoder"):  # Its halves may be of any family.
        half = source.setting("decoder")
        if isinstance(half, dict):
            return f"decoder.{_tied_head(replace(source, config=half))}"
    if (family := family_of(source)).kind:
        return family.tied_head or "lm_head"
    facts = facts_of(source)
    tied = [name for name in facts.tied if facts.may_be_linear(name)] if facts else []
    return next((module_of(name) for name in tied if name.endswith(".weight")), "lm_head")


def _ending(module: str) -> str | None:
    found = _FROM_LAYER_ON.search(module)
    return found[0] if found else None
