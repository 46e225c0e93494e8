"""Restores transformers' names, config and tokenizer for a language model of llama.cpp."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from weighbridge.checkpoint import Checkpoint, Config
from weighbridge.checkpoint.side_files import has_tokenizer
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.formats.containers.gguf.metadata import Metadata
from weighbridge.formats.layouts.llama_cpp import rope, unfusing
from weighbridge.formats.layouts.llama_cpp.facts import Facts, inferred, require_same_model
from weighbridge.formats.layouts.llama_cpp.families import deepseek, gemma, gpt2, llama, mamba, qwen
from weighbridge.formats.layouts.llama_cpp.families.decoder import LanguageFamily
from weighbridge.formats.layouts.llama_cpp.families.phi3 import PHI3
from weighbridge.formats.layouts.llama_cpp.rules import Renamer
from weighbridge.formats.layouts.llama_cpp.tokenizer_files import TokenizerMetadata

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
    "phi3": PHI3,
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
_REDUNDANT_KEYS = """
    expert_used_count rope.scaling.original_context_length tensor_data_layout use_parallel_residual
    vocab_size feed_forward_length expert_feed_forward_length expert_shared_feed_forward_length
"""


def language_family(architecture: str, names: Collection[str]) -> LanguageFamily | None:
    if architecture in _VARIANTS:
        mark, variant = _VARIANTS[architecture]
        if any(name.endswith(mark) for name in names):
            return variant
    return FAMILIES.get(architecture)


def restore(
    stored: Checkpoint,
    family: LanguageFamily,
    values: Mapping[str, Any],
    given: Config | None,
    dtype: str,
) -> Checkpoint:
    """`values` is the file's metadata, and `given` the config of `config_from`."""
    metadata = Metadata(stored.uri, values, f"{values['general.architecture']}.")
    renamer = Renamer(stored.uri, family.model_type, stored.tensors)
    facts, findings = _rename(family, renamer, metadata)
    config = {
        "architectures": [family.class_name],
        "model_type": family.model_type,
        "vocab_size": facts.sizes["vocab"],
        "tie_word_embeddings": not facts.flags["untied"],
        **family.config(facts),
    }
    renamer.unclaimed |= facts.tables
    tensors = renamer.finish()
    tokenizer = TokenizerMetadata(stored.uri, values, facts.sizes["vocab"])
    if given is not None:
        require_same_model(stored.uri, config, given)
        config = given
    else:
        if values.get(f"{metadata.prefix}attention.causal") is True:
            metadata.ignore("attention.causal")
        findings += _judge_config(facts)
        config |= tokenizer.token_ids() | {"dtype": dtype}
        if any(tensor.encoding.quantized for tensor in tensors.values()):
            why = "quantized weights do not show the original's"
            findings.append(inferred("dtype", dtype, why))
    rebuilt = {} if has_tokenizer(stored.side_files) else tokenizer.files()
    files = {**rebuilt, **stored.side_files}
    findings += tokenizer.findings
    return replace(stored, tensors=tensors, config=config, side_files=files, findings=findings)


def _judge_config(facts: Facts) -> list[Finding]:
    """Returns what the rebuilt config leaves out or infers, and raises if it is unusable."""
    if facts.unsettled:
        raise CheckpointError(
            ErrorCode.MISSING_CONFIG,
            f"no config can be rebuilt from {facts.metadata.uri}, as {facts.unsettled[0]}; set "
            "`config_from` to the model that it was made from",
        )
    facts.metadata.ignore(*_REDUNDANT_KEYS.split())
    if not (unread := facts.metadata.unread_keys()):
        return facts.findings
    message = (
        f"config.json has no counterpart of {', '.join(unread[:10])}, so the model may behave "
        "differently; `config_from` gives it the original's."
    )
    return [finding("warn", FindingCode.UNUSED_METADATA, message), *facts.findings]


def _rename(
    family: LanguageFamily, renamer: Renamer, metadata: Metadata
) -> tuple[Facts, list[Finding]]:
    """Returns what the tensors show of the model, and notes on those that are left out."""
    stored = renamer.unclaimed
    blocks = metadata.count("block_count")
    layers = blocks - metadata.count("nextn_predict_layers", 0, least=0)
    if layers < 1:
        raise metadata.invalid("nextn_predict_layers", "leaves no layers")
    renamer.sizes |= family.sizes(metadata) | {
        "layers": layers,
        "hidden": metadata.count("embedding_length"),
        "experts": metadata.count("expert_count", 0, least=0),
    }
    unfusing.fold_scales(renamer)
    input_scales = [name for name in stored if name.endswith(".input_scale")]
    findings = _set_aside(renamer, input_scales, "scale a layer's input, not its weight")
    tables = {name: stored.pop(name) for name in rope.TABLES if name in stored}
    renamer.apply(family.outside)
    sparse_layers = []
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
            sparse_layers.append(layer)
        renamer.apply([*family.layer, *feed_forward], prefix, f"{family.layers_name}.{layer}.")
    drafts = tuple(f"blk.{n}." for n in range(layers, min(blocks, layers + len(stored))))
    draft_tensors = [name for name in stored if name.startswith(drafts)]
    findings += _set_aside(renamer, draft_tensors, "serve only speculative decoding")
    return Facts(metadata, renamer.sizes, renamer.flags, tables, sparse_layers), findings


def _set_aside(renamer: Renamer, names: list[str], purpose: str) -> list[Finding]:
    if not names:
        return []
    for name in names:
        del renamer.unclaimed[name]
    message = f"{len(names)} tensors, such as {names[0]}, are left out: they {purpose}."
    return [finding("info", FindingCode.TENSORS_SET_ASIDE, message)]
