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
from weighbridge.families.language_part import language_config
from weighbridge.formats.containers.gguf.metadata import Metadata
from weighbridge.formats.layouts.llama_cpp import pooling, rope, unfusing
from weighbridge.formats.layouts.llama_cpp.facts import Facts, inferred, require_same_model
from weighbridge.formats.layouts.llama_cpp.families import (
    bert,
    deepseek,
    gemma,
    glm,
    gpt2,
    llama,
    mamba,
    qwen,
    qwen3_5,
)
from weighbridge.formats.layouts.llama_cpp.families.decoder import ROUTER_BIAS, LanguageFamily
from weighbridge.formats.layouts.llama_cpp.families.gemma4 import GEMMA4
from weighbridge.formats.layouts.llama_cpp.families.gpt_oss import GPT_OSS
from weighbridge.formats.layouts.llama_cpp.families.hunyuan import HY_V3
from weighbridge.formats.layouts.llama_cpp.families.minimax import MINIMAX_M2
from weighbridge.formats.layouts.llama_cpp.families.nemotron import NEMOTRON_H
from weighbridge.formats.layouts.llama_cpp.families.phi3 import PHI3
from weighbridge.formats.layouts.llama_cpp.rules import Renamer
from weighbridge.formats.layouts.llama_cpp.tokenizer_files import TokenizerMetadata

FAMILIES = {
    "llama": llama.LLAMA,
    "granite": llama.GRANITE,
    "smollm3": llama.SMOLLM3,
    "mistral3": llama.MISTRAL,
    "mistral4": deepseek.MISTRAL4,
    "qwen2": qwen.QWEN2,
    "qwen2moe": qwen.QWEN2_MOE,
    "qwen2vl": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3moe": qwen.QWEN3_MOE,
    "qwen3vl": qwen.QWEN3,
    "qwen3vlmoe": qwen.QWEN3_MOE,
    "qwen35": qwen3_5.QWEN3_5,
    "qwen35moe": qwen3_5.QWEN3_5_MOE,
    "gemma": gemma.GEMMA,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "gemma4": GEMMA4,
    "phi3": PHI3,
    "gpt2": gpt2.GPT2,
    "gpt-oss": GPT_OSS,
    "deepseek2": deepseek.DEEPSEEK_V2,
    "deepseek32": deepseek.DEEPSEEK_V32,
    "glm4": glm.GLM4,
    "glm4moe": glm.GLM4_MOE,
    "glm-dsa": deepseek.GLM_DSA,
    "minimax-m2": MINIMAX_M2,
    "hy_v3": HY_V3,
    "nemotron_h": NEMOTRON_H,
    "nemotron_h_moe": NEMOTRON_H,
    "mamba": mamba.MAMBA,
    "bert": bert.BERT,
}
_ROUTER = "ffn_gate_inp.weight"
# Families that share an architecture's name, by a tensor or a key that only they have.
VARIANTS = {
    "llama": (_ROUTER, llama.MIXTRAL),
    "mistral3": ("attention.temperature_scale", llama.MINISTRAL3),
    "deepseek2": (ROUTER_BIAS, deepseek.DEEPSEEK_V3),
    "qwen3": (pooling.SCORES, qwen.QWEN3_CLASSIFIER),
    "bert": (pooling.SCORES, bert.BERT_CLASSIFIER),
}
# Shapes give these, or they change nothing unless the family asks for them.
_REDUNDANT_KEYS = """
    expert_used_count rope.scaling.original_context_length tensor_data_layout use_parallel_residual
    context_length vocab_size feed_forward_length expert_feed_forward_length
    expert_shared_feed_forward_length
"""


def language_family(architecture: str, names: Collection[str]) -> LanguageFamily | None:
    """`names` are those of the file's tensors and of its keys."""
    if architecture in VARIANTS:
        mark, variant = VARIANTS[architecture]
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
        **({"tie_word_embeddings": not facts.flags["untied"]} if "untied" in facts.flags else {}),
        **family.config(facts),
    }
    of_embedder = pooling.embedder_files(facts)
    renamer.unclaimed |= facts.tables
    tensors = renamer.finish()
    tokenizer = TokenizerMetadata(stored.uri, values, facts.sizes["vocab"])
    # A RoBERTa's config does not fit what llama.cpp made of it, so only its tokenizer is taken.
    if given is not None and (family.model_type != "bert" or given.get("model_type") == "bert"):
        if isinstance(given.get("text_config"), dict):
            given = language_config(given, family.model_type) | {
                "architectures": [family.class_name]
            }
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
    files = {**rebuilt, **of_embedder, **stored.side_files}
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
    unfusing.fold_scales(renamer, family.claims)
    input_scales = [name for name in stored if name.endswith(".input_scale")]
    findings = _set_aside(renamer, input_scales, "scale a layer's input, not its weight")
    tables = {name: stored.pop(name) for name in rope.TABLES if name in stored}
    renamer.apply(family.outside)
    if pooling.SCORES in stored and "labels" not in renamer.sizes and family.model_type == "qwen3":
        metadata.ignore("classifier.output_labels")
        findings += _set_aside(renamer, [pooling.SCORES], "repeat rows of the embedding")
    sparse_layers: list[int] = []
    layers_with: dict[str, list[int]] = {mark: [] for mark in family.parts}
    for layer in range(layers):
        prefix = f"blk.{layer}."
        if not family.claims("attn_qkv"):
            unfusing.split_qkv(renamer, prefix)
        unfusing.split_gate_and_up(renamer, prefix)
        unfusing.stack_experts(renamer, prefix)
        unfusing.join_keys_and_values(renamer, prefix)
        if family.prepare:
            family.prepare(renamer, metadata, layer)
        feed_forward = family.dense
        if family.sparse and (prefix + _ROUTER in stored or not family.dense):
            feed_forward = family.sparse
            sparse_layers.append(layer)
        rules = [*family.layer, *feed_forward]
        for mark in (mark for mark in family.parts if prefix + mark in stored):
            rules += family.parts[mark]
            layers_with[mark].append(layer)
        renamer.apply(rules, prefix, f"{family.layers_name}.{layer}.")
    drafts = tuple(f"blk.{n}." for n in range(layers, min(blocks, layers + len(stored))))
    draft_tensors = [name for name in stored if name.startswith(drafts)]
    findings += _set_aside(renamer, draft_tensors, "serve only speculative decoding")
    return Facts(
        metadata, renamer.sizes, renamer.flags, tables, sparse_layers, layers_with
    ), findings


def _set_aside(renamer: Renamer, names: list[str], purpose: str) -> list[Finding]:
    if not names:
        return []
    for name in names:
        del renamer.unclaimed[name]
    message = f"{len(names)} tensors, such as {names[0]}, are left out: they {purpose}."
    return [finding("info", FindingCode.TENSORS_SET_ASIDE, message)]
