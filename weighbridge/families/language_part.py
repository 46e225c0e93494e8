"""Gives the language model of a multimodal checkpoint as a checkpoint of its own."""

import re
from dataclasses import replace

from weighbridge.checkpoint import Checkpoint, Config
from weighbridge.checkpoint.views import RowRange
from weighbridge.families.catalog import family_name, text_family_name
from weighbridge.families.experts import unstack_experts
from weighbridge.families.roles import has_language_model, name_in_tower

_PREFIX = re.compile(r"^(model\.)?(language_model|text_model)\.(model\.)?")


def _plain_family(family: str) -> str:
    """On text alone, Qwen's vision models are its plain ones."""
    return re.sub(r"(_5)?_vl", "", family.removesuffix("_text"))


def is_language_part(candidate: Checkpoint, reference: Checkpoint) -> bool:
    """Returns whether the candidate's config describes only the reference's language model."""
    is_text_only = candidate.config is not None and "text_config" not in candidate.config
    return (
        is_text_only
        and isinstance((reference.config or {}).get("text_config"), dict)
        and _plain_family(family_name(candidate)) == _plain_family(text_family_name(reference))
        and not any(map(name_in_tower, candidate.tensors))
    )


def language_config(whole: Config, family: str) -> Config:
    shared = {key: whole[key] for key in ("tie_word_embeddings", "eos_token_id") if key in whole}
    config: Config = whole["text_config"] | shared | {"model_type": family}
    config.pop("architectures", None)
    if "_vl" in str(whole.get("model_type")) and "_vl" not in family:
        for key in ("rope_parameters", "rope_scaling"):
            if isinstance(rope := config.get(key), dict):
                plain = {k: v for k, v in rope.items() if "mrope" not in f"{k} {v}"}
                config[key] = {"rope_type": "default", **plain}
    return config


def language_part(checkpoint: Checkpoint, candidate: Checkpoint) -> Checkpoint:
    """Returns the language model, as a model of the candidate's kind."""
    own, is_prefixed = text_family_name(checkpoint), has_language_model(checkpoint)
    family = family_name(candidate) if "_vl" in own else own
    if family != own:  # The plain class joins single experts, and loads no transposed stacks.
        checkpoint = unstack_experts(checkpoint)
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        inner = _PREFIX.sub("model.", name).replace("model.lm_head.", "lm_head.")
        has_prefix = inner != name or name.startswith("lm_head.")
        is_inside = has_prefix if is_prefixed else not name_in_tower(name)
        if is_inside:
            tensors[inner] = RowRange(inner, tensor.shape, tensor)
    config = language_config(checkpoint.config or {}, family)
    side_files = {n: file for n, file in checkpoint.side_files.items() if "processor" not in n}
    return replace(
        checkpoint, config=config, tensors=tensors, side_files=side_files, undecoded=None
    )
