"""MiniMax M2, which has one norm across all heads of its queries, and one across its keys."""

from weighbridge.checkpoint import Config
from weighbridge.families.experts import EXPERT_NAMES
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families import decoder
from weighbridge.formats.layouts.llama_cpp.families.decoder import NORMS, LanguageFamily
from weighbridge.formats.layouts.llama_cpp.rules import Rule


def _config(facts: Facts) -> Config:
    return {
        **decoder.base_config(facts),
        **decoder.partial_rope_config(facts),
        **decoder.sigmoid_routing(facts, "num_local_experts"),
        **facts.usual(hidden_act="silu"),
        "intermediate_size": facts.sizes["expert_ffn"],
        "rotary_dim": facts.metadata.count("rope.dimension_count", facts.sizes["head"]),
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
    }


MINIMAX_M2 = LanguageFamily(
    "minimax_m2",
    "MiniMaxM2ForCausalLM",
    _config,
    layer=[
        *NORMS,
        *decoder.attention(bias=False, output_bias=False),
        Rule("attn_q_norm", "self_attn.q_norm", "heads*head"),
        Rule("attn_k_norm", "self_attn.k_norm", "kv_heads*head"),
    ],
    sparse=[
        *decoder.experts("block_sparse_moe", EXPERT_NAMES["mixtral"]),
        decoder.router_bias("block_sparse_moe.e_score_correction_bias"),
    ],
)
