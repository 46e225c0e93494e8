"""A language model of llama.cpp, under transformers' names and with its config."""

from collections.abc import Collection, Mapping
from typing import Any

from weighbridge.checkpoint import Config, Tensor
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.formats.containers.gguf.metadata import Metadata
from weighbridge.formats.layouts.llama_cpp import rope, unfusing
from weighbridge.formats.layouts.llama_cpp.facts import Facts, require_same_model
from weighbridge.formats.layouts.llama_cpp.families import (
    deepseek,
    gemma,
    gpt2,
    llama,
    mamba,
    phi3,
    qwen,
)
from weighbridge.formats.layouts.llama_cpp.families.decoder import LanguageFamily
from weighbridge.formats.layouts.llama_cpp.rules import Renamer

FAMILIES = {
    "llama": llama.LLAMA,
    "granite": llama.GRANITE,
    "smollm3": llama.SMOLLM3,
    "qwen2": qwen.QWEN2,
    "qwen2moe": qwen.QWEN2_MOE,
    "qwen3": qwen.QWEN3,
    "qwen3moe": qwen.QWEN3_MOE,
    "gemma": gemma.GEMMA,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "phi3": phi3.PHI3,
    "gpt2": gpt2.GPT2,
    "deepseek2": deepseek.DEEPSEEK_V2,
    "mamba": mamba.MAMBA,
}
_ROUTER = "ffn_gate_inp.weight"
# Families that share an architecture's name, by a tensor that only they have.
_VARIANTS = {
    "llama": (_ROUTER, llama.MIXTRAL),
    "deepseek2": (deepseek.ROUTER_BIAS, deepseek.DEEPSEEK_V3),
}
# Shapes give these, or they change nothing unless the family asks for them.
_REDUNDANT_KEYS = (
    "expert_used_count",
    "rope.scaling.original_context_length",
    "tensor_data_layout",
    "use_parallel_residual",
    "vocab_size",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
)


def language_family(architecture: str, names: Collection[str]) -> LanguageFamily | None:
    if architecture in _VARIANTS:
        mark, variant = _VARIANTS[architecture]
        if any(name.endswith(mark) for name in names):
            return variant
    return FAMILIES.get(architecture)


def restore_language_model(
    uri: str,
    family: LanguageFamily,
    values: Mapping[str, Any],
    stored: Mapping[str, Tensor],
    given: Config | None,
) -> tuple[dict[str, Tensor], Config, list[Finding]]:
    """`given` is the config of `config_from`."""
    metadata = Metadata(uri, values, f"{values['general.architecture']}.")
    renamer = Renamer(uri, family.model_type, stored)
    facts = Facts(metadata, renamer.sizes, renamer.flags)
    notes = _rename(family, renamer, facts)
    config = {
        "architectures": [family.class_name],
        "model_type": family.model_type,
        "vocab_size": facts.sizes["vocab"],
        "tie_word_embeddings": not facts.flags["untied"],
        **family.config(facts),
    }
    renamer.unclaimed |= facts.tables
    tensors = renamer.finish()
    if given is not None:
        require_same_model(uri, config, given)
        return tensors, given, notes
    if facts.unsettled:
        raise CheckpointError(
            ErrorCode.MISSING_CONFIG,
            f"no config can be rebuilt from {uri}, as {facts.unsettled[0]}; set `config_from` to "
            "the model that it was made from",
        )
    metadata.ignore(*_REDUNDANT_KEYS)
    if values.get(f"{metadata.prefix}attention.causal") is True:
        metadata.ignore("attention.causal")
    if unread := metadata.unread_keys():
        message = (
            f"config.json has no counterpart of {', '.join(unread[:10])}, so the model may behave "
            "differently; `config_from` gives it the original's."
        )
        notes.append(finding("warn", FindingCode.UNUSED_METADATA, message))
    return tensors, config, notes + facts.findings


def _rename(family: LanguageFamily, renamer: Renamer, facts: Facts) -> list[Finding]:
    metadata, stored = facts.metadata, renamer.unclaimed
    blocks = metadata.count("block_count")
    layers = blocks - metadata.count("nextn_predict_layers", 0, least=0)
    if layers < 1:
        raise metadata.invalid("nextn_predict_layers", "leaves no layers")
    renamer.sizes |= family.sizes(metadata) | {
        "layers": layers,
        "hidden": metadata.count("embedding_length"),
        "experts": metadata.count("expert_count", 0, least=0),
    }
    input_scales = unfusing.fold_scales(renamer)
    facts.tables = {name: stored.pop(name) for name in rope.TABLES if name in stored}
    renamer.apply(family.outside)
    for layer in range(layers):
        prefix = f"blk.{layer}."
        if not any(rule.stored == "attn_qkv" for rule in family.layer):
            unfusing.split_qkv(renamer, prefix)
        unfusing.split_gate_and_up(renamer, prefix)
        unfusing.stack_experts(renamer, prefix)
        unfusing.join_keys_and_values(renamer, prefix)
        feed_forward = family.dense
        if family.sparse and (prefix + _ROUTER in stored or not family.dense):
            feed_forward = family.sparse
            facts.sparse_layers.append(layer)
        renamer.apply([*family.layer, *feed_forward], prefix, f"{family.layers_name}.{layer}.")
    drafts = tuple(f"blk.{n}." for n in range(layers, min(blocks, layers + len(stored))))
    draft_tensors = [name for name in stored if name.startswith(drafts)]
    for name in draft_tensors:
        del stored[name]
    return [
        finding(
            "info",
            FindingCode.TENSORS_SET_ASIDE,
            f"{len(names)} tensors, such as {names[0]}, are left out: they {purpose}.",
        )
        for names, purpose in (
            (input_scales, "scale a layer's input, not its weight"),
            (draft_tensors, "serve only speculative decoding"),
        )
        if names
    ]
