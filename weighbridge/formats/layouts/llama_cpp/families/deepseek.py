"""DeepSeek V2 and V3 share an architecture name. Only V3's routers have a bias."""

from dataclasses import replace

from weighbridge.checkpoint import Config
from weighbridge.formats.containers.gguf.metadata import Metadata
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families import decoder
from weighbridge.formats.layouts.llama_cpp.families.decoder import NORMS, LanguageFamily, mlp
from weighbridge.formats.layouts.llama_cpp.rope import rope_config
from weighbridge.formats.layouts.llama_cpp.rules import Rule

ROUTER_BIAS = "exp_probs_b.bias"
_SOFTMAX, _SIGMOID = 1, 2
# Older files lack the groups. These are V2's and V3's, by their number of experts.
_PUBLISHED_GROUPS = {160: (8, 3), 256: (8, 4)}


def _sizes(metadata: Metadata) -> dict[str, int]:
    # Where the `_mla` keys exist, the plain ones describe llama.cpp's absorbed form.
    metadata.ignore("attention.head_count_kv", "attention.key_length", "attention.value_length")
    form = "_mla" if "attention.key_length_mla" in metadata else ""
    heads, rope = metadata.count("attention.head_count"), metadata.count("rope.dimension_count")
    return {
        "heads": heads,
        "kv_heads": heads,
        "rope": rope,
        "nope": metadata.count(f"attention.key_length{form}", least=rope + 1) - rope,
        "value": metadata.count(f"attention.value_length{form}"),
        "kv_rank": metadata.count("attention.kv_lora_rank"),
        "q_rank": metadata.count("attention.q_lora_rank", 0, least=0),
    }


def _routing(facts: Facts, gating: int) -> Config:
    metadata, sizes = facts.metadata, facts.sizes
    config = decoder.routing_config(facts, "n_routed_experts")
    if metadata.count("expert_gating_func", gating) != gating:
        facts.unsettled.append("its routers score experts as neither V2 nor V3 does")
    if facts.sparse_layers != list(range(facts.sparse_layers[0], sizes["layers"])):
        facts.unsettled.append("dense layers follow layers with experts")
    groups, used = _PUBLISHED_GROUPS.get(sizes["experts"], (1, 1))
    groups = metadata.count("expert_group_count", 0, least=0) or facts.infer("n_group", groups)
    used = metadata.count("expert_group_used_count", 0, least=0) or facts.infer("topk_group", used)
    greedy = "group_limited_greedy" if groups > 1 else "greedy"
    return config | {
        "moe_intermediate_size": sizes["expert_ffn"],
        "n_shared_experts": sizes["shared"],
        "first_k_dense_replace": facts.sparse_layers[0],
        "routed_scaling_factor": metadata.number("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": metadata.flag("expert_weights_norm", False),
        "scoring_func": "sigmoid" if gating == _SIGMOID else "softmax",
        "n_group": groups,
        "topk_group": used,
        **facts.usual(topk_method="noaux_tc" if gating == _SIGMOID else greedy),
    }


def _config(facts: Facts, gating: int) -> Config:
    sizes = facts.sizes
    facts.metadata.ignore("leading_dense_block_count", "expert_shared_count")
    is_dense = not facts.sparse_layers
    return {
        **decoder.base_config(facts),
        "q_lora_rank": sizes["q_rank"] if facts.flags["q_lora"] else None,
        "kv_lora_rank": sizes["kv_rank"],
        "qk_nope_head_dim": sizes["nope"],
        "qk_rope_head_dim": sizes["rope"],
        "v_head_dim": sizes["value"],
        **facts.usual(hidden_act="silu"),
        **rope_config(facts, sizes["rope"]),
        **({"first_k_dense_replace": sizes["layers"]} if is_dense else _routing(facts, gating)),
    }


def _v3_config(facts: Facts) -> Config:
    config = _config(facts, _SIGMOID) | facts.usual(rope_interleave=True)
    return config | {"num_nextn_predict_layers": 0}


_QUERIES = "heads*nope+heads*rope"
_BIAS = "attention_bias"

DEEPSEEK_V2 = LanguageFamily(
    "deepseek_v2",
    "DeepseekV2ForCausalLM",
    lambda facts: _config(facts, _SOFTMAX),
    layer=[
        *NORMS,
        Rule("attn_q_a", "self_attn.q_a_proj", "q_rank hidden", bias=_BIAS, when="q_lora"),
        Rule("attn_q_a_norm", "self_attn.q_a_layernorm", "q_rank", when="q_lora"),
        Rule("attn_q_b", "self_attn.q_b_proj", f"{_QUERIES} q_rank", when="q_lora"),
        Rule("attn_q", "self_attn.q_proj", f"{_QUERIES} hidden", unless="q_lora"),
        Rule("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", "kv_rank+rope hidden", bias=_BIAS),
        Rule("attn_kv_a_norm", "self_attn.kv_a_layernorm", "kv_rank"),
        Rule("attn_kv_b", "self_attn.kv_b_proj", "heads*nope+heads*value kv_rank"),
        Rule("attn_output", "self_attn.o_proj", "hidden heads*value", bias=_BIAS),
    ],
    dense=mlp(),
    sparse=[*decoder.experts(), *mlp("_shexp", "mlp.shared_experts", "shared*expert_ffn")],
    sizes=_sizes,
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V2,
    model_type="deepseek_v3",
    class_name="DeepseekV3ForCausalLM",
    config=_v3_config,
    sparse=[
        *DEEPSEEK_V2.sparse,
        Rule(ROUTER_BIAS, "mlp.gate.e_score_correction_bias", "experts", bare=True),
    ],
)
