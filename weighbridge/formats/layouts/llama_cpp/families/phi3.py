"""Phi-3 and Phi-4 have projections that are fused in transformers too."""

from weighbridge.checkpoint import Config
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families import decoder
from weighbridge.formats.layouts.llama_cpp.families.decoder import NORMS, LanguageFamily
from weighbridge.formats.layouts.llama_cpp.rope import original_context, rope_config
from weighbridge.formats.layouts.llama_cpp.rules import Rule


def _config(facts: Facts) -> Config:
    head = facts.sizes["head"]
    rotated = min(facts.metadata.count("rope.dimension_count", head), head)
    config = {
        **decoder.base_config(facts),
        **facts.usual(hidden_act="silu"),
        **rope_config(facts, rotated),
        "partial_rotary_factor": rotated / head,
        "original_max_position_embeddings": original_context(facts),
        "sliding_window": facts.metadata.count("attention.sliding_window", 0, least=0) or None,
    }
    if head * facts.sizes["heads"] != facts.sizes["hidden"]:
        config["head_dim"] = head
    return config


PHI3 = LanguageFamily(
    "phi3",
    "Phi3ForCausalLM",
    _config,
    layer=[
        *NORMS,
        Rule("attn_output", "self_attn.o_proj", "hidden heads*head"),
        Rule("attn_qkv", "self_attn.qkv_proj", "heads*head+2*kv_heads*head hidden"),
        Rule("ffn_up", "mlp.gate_up_proj", "2*ffn hidden"),
        Rule("ffn_down", "mlp.down_proj", "hidden ffn"),
    ],
)
