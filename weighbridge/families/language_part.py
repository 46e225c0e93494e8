"""Gives the language model of a multimodal checkpoint as a checkpoint of its own."""

import re
from dataclasses import replace

from weighbridge.checkpoint import Checkpoint
from weighbridge.checkpoint.views import RowRange
from weighbridge.families.catalog import family_name, text_family_name
from weighbridge.families.roles import has_language_model, name_in_tower

_PREFIX = re.compile(r"^(model\.)?(language_model|text_model)\.(model\.)?")


def is_language_part(candidate: Checkpoint, reference: Checkpoint) -> bool:
    """Returns whether the candidate's config describes only the reference's language model."""
    family = family_name(candidate).removesuffix("_text")
    is_text_only = candidate.config is not None and "text_config" not in candidate.config
    return (
        is_text_only
        and isinstance((reference.config or {}).get("text_config"), dict)
        and family == text_family_name(reference).removesuffix("_text")
        and not any(map(name_in_tower, candidate.tensors))
    )


def language_part(checkpoint: Checkpoint) -> Checkpoint:
    whole, is_prefixed = checkpoint.config or {}, has_language_model(checkpoint)
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        inner = _PREFIX.sub("model.", name).replace("model.lm_head.", "lm_head.")
        has_prefix = inner != name or name.startswith("lm_head.")
        is_inside = has_prefix if is_prefixed else not name_in_tower(name)
        if is_inside:
            tensors[inner] = RowRange(inner, tensor.shape, tensor)
    shared = {key: whole[key] for key in ("tie_word_embeddings", "eos_token_id") if key in whole}
    config = whole["text_config"] | shared | {"model_type": text_family_name(checkpoint)}
    config.pop("architectures", None)
    side_files = {n: file for n, file in checkpoint.side_files.items() if "processor" not in n}
    return replace(
        checkpoint, config=config, tensors=tensors, side_files=side_files, undecoded=None
    )
