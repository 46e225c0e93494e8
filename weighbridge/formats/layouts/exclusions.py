"""The layers that stay unquantized, as each layout's config has to list them."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from weighbridge.checkpoint import Checkpoint
from weighbridge.families.catalog import KNOWN, family_of, is_diffusers
from weighbridge.families.class_facts import facts_of
from weighbridge.families.experts import expert_stack_of
from weighbridge.families.roles import (
    Role,
    from_tower_on,
    has_language_model,
    is_matrix,
    module_of,
    role_of,
)

# A tied head has no tensor, but is a layer all the same. Most are called `lm_head`.
_TIED_HEADS = {
    "lm_head.decoder": "bert-generation camembert data2vec-text roberta roberta-prelayernorm "
    "xlm-roberta xlm-roberta-xl xmod",
    "cls.predictions.decoder": "bert big_bird ernie megatron-bert roc_bert roformer",
    "output_projection": "biogpt trocr",
    "embed_out": "gpt_neox_japanese",
    "generator_lm_head": "electra",
    "decoder": "modernbert-decoder",
    "proj_out": "whisper",
    "pred_layer.proj": "xlm",
    "lm_loss": "xlnet",
}
_TIED_HEAD_OF = {family: head for head, names in _TIED_HEADS.items() for family in names.split()}
# Unquantized linear layers that transformers renames on loading, before it reads the list.
_LOADED_AS = {
    "phimoe": ("block_sparse_moe.gate", "mlp.router"),
    "deepseek_v4": (".attn.indexer.", ".self_attn.compressor.indexer.scorer."),
}
_FROM_LAYER_ON = re.compile(r"\blayers\.\d+\..*")


@dataclass(frozen=True)
class Exclusions:
    modules: list[str]
    """As the checkpoint names them."""

    endings: list[str]
    """How those of a multimodal model end, whatever prefix a runtime gives its parts."""

    towers: list[str]
    """Modules, under any prefix, in which nothing is quantized."""

    has_quantized_head: bool

    def as_names(self) -> list[str]:
        """For loaders that compare whole names, or their ends."""
        inner = filter(None, map(from_tower_on, self.modules))
        return list(dict.fromkeys([*self.modules, *inner, *self.endings]))

    def as_expressions(self) -> list[str]:
        towers = [rf"re:(.*\.)?{re.escape(tower)}(\.|$)" for tower in self.towers]
        endings = [rf"re:(.*\.)?{re.escape(ending)}$" for ending in self.endings]
        return [*self.modules, *towers, *endings]

    def as_globs(self) -> list[str]:
        towers = [glob for tower in self.towers for glob in (f"{tower}.*", f"*.{tower}.*")]
        return [*self.modules, *towers, *(f"*.{ending}" for ending in self.endings)]


def exclusions_of(source: Checkpoint, kept: Collection[str]) -> Exclusions:
    """Every module that a runtime could take for a quantized layer, but that is not one."""
    family = family_of(source)
    modules = [module_of(name) for name in kept if is_matrix(source.tensors[name])]
    modules += dict.fromkeys(filter(None, map(expert_stack_of, modules)))
    if family in _LOADED_AS:
        modules += [module.replace(*_LOADED_AS[family]) for module in modules]
    quantized = [tensor for name, tensor in source.tensors.items() if name not in kept]
    with_head = any(role_of(tensor) is Role.HEAD for tensor in quantized)
    heads = [] if with_head or is_diffusers(source) else [_tied_head(source)]
    # From all names, as a tower's one linear layer may be stored under another name than `weight`.
    towers = {inner.partition(".")[0] for inner in map(from_tower_on, kept) if inner}
    endings = []
    if towers or has_language_model(source):
        outside = [module for module in modules if not from_tower_on(module)]
        endings = [*dict.fromkeys(filter(None, map(_ending, outside))), *heads]
        taken = {_ending(module_of(tensor.name)) for tensor in quantized}
        endings = [ending for ending in endings if ending not in taken]
    return Exclusions(list(dict.fromkeys(modules + heads)), endings, sorted(towers), with_head)


def _tied_head(source: Checkpoint) -> str:
    if family_of(source).endswith("encoder-decoder"):  # Its halves may be of any family.
        half = source.setting("decoder")
        if isinstance(half, dict):
            return f"decoder.{_tied_head(replace(source, config=half))}"
    facts = facts_of(source)
    tied = [name for name in facts.tied if facts.may_be_linear(name)] if facts else []
    of_class = next((module_of(name) for name in tied if name.endswith(".weight")), "lm_head")
    return _TIED_HEAD_OF.get(
        family_of(source), "lm_head" if family_of(source) in KNOWN else of_class
    )


def _ending(module: str) -> str | None:
    found = _FROM_LAYER_ON.search(module)
    return found[0] if found else None
