"""DeepSeek V2 and V3, Kimi, and the others with latent attention. V3's routers have a bias."""

from dataclasses import replace

from weighbridge.checkpoint import Config
from weighbridge.formats.containers.gguf.metadata import Metadata
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families import decoder
from weighbridge.formats.layouts.llama_cpp.families.decoder import (
    NORMS,
    SIGMOID,
    SOFTMAX,
    LanguageFamily,
    mlp,
)
from weighbridge.formats.layouts.llama_cpp.rope import rope_config, with_scaled_queries
from weighbridge.formats.layouts.llama_cpp.rules import Rule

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
    groups, used = _PUBLISHED_GROUPS.get(sizes["experts"], (1, 1))
    groups = metadata.count("expert_group_count", 0, least=0) or facts.infer("n_group", groups)
    used = metadata.count("expert_group_used_count", 0, least=0) or facts.infer("topk_group", used)
    greedy = "group_limited_greedy" if groups > 1 else "greedy"
    return config | {
        "moe_intermediate_size": sizes["expert_ffn"],
        "n_shared_experts": sizes["shared"],
        "first_k_dense_replace": decoder.leading_dense_layers(facts),
        "routed_scaling_factor": metadata.number("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": metadata.flag("expert_weights_norm", False),
        "scoring_func": "sigmoid" if gating == SIGMOID else "softmax",
        "n_group": groups,
        "topk_group": used,
        **facts.usual(topk_method="noaux_tc" if gating == SIGMOID else greedy),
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
    config = _config(facts, SIGMOID) | facts.usual(rope_interleave=True)
    return config | {"num_nextn_predict_layers": 0}


_QUERIES = "heads*nope+heads*rope"
_BIAS = "attention_bias"

DEEPSEEK_V2 = LanguageFamily(
    "deepseek_v2",
    "DeepseekV2ForCausalLM",
    lambda facts: _config(facts, SOFTMAX),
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
        decoder.router_bias("mlp.gate.e_score_correction_bias"),
    ],
)

_INDEXER = "indexer.attn_k.weight"


def _indexed_config(facts: Facts) -> Config:
    facts.metadata.ignore("attention.indexer.head_count", "attention.indexer.key_length")
    facts.metadata.ignore("attention.layer_norm_epsilon")  # That of the indexer's norm is fixed.
    if not facts.layers_with[_INDEXER]:
        raise facts.metadata.invalid("attention.indexer.top_k", "has no indexer to go with it")
    return _v3_config(facts) | {
        "index_n_heads": facts.sizes["index_heads"],
        "index_head_dim": facts.sizes["index_head"],
        "index_topk": facts.metadata.count("attention.indexer.top_k"),
        "moe_layer_freq": 1,
    }


def _glm_config(facts: Facts) -> Config:
    layers = range(facts.sizes["layers"])
    stored = facts.metadata.numbers("attention.indexer.types", None, None)
    has_own = stored or [layer in facts.layers_with[_INDEXER] for layer in layers]
    kinds = ["full" if flag else "shared" for flag in has_own[: len(layers)]]
    return (
        _indexed_config(facts)
        | facts.usual(indexer_rope_interleave=True)
        | {"indexer_types": kinds}
    )


def _mistral4_config(facts: Facts) -> Config:
    config = _config(facts, SOFTMAX) | facts.usual(rope_interleave=True)
    del config["scoring_func"], config["topk_method"]
    rotated = facts.sizes["rope"] / (facts.sizes["rope"] + facts.sizes["nope"])
    return with_scaled_queries(facts, config, partial_rotary_factor=rotated)


DEEPSEEK_V32 = replace(
    DEEPSEEK_V3,
    model_type="deepseek_v32",
    class_name="DeepseekV32ForCausalLM",
    config=_indexed_config,
    parts={
        _INDEXER: [
            Rule("indexer.attn_k", "self_attn.indexer.wk", "index_head hidden"),
            Rule("indexer.k_norm", "self_attn.indexer.k_norm", "index_head", bias=True),
            Rule("indexer.proj", "self_attn.indexer.weights_proj", "index_heads hidden"),
            Rule("indexer.attn_q_b", "self_attn.indexer.wq_b", "index_heads*index_head q_rank"),
        ]
    },
)
GLM_DSA = replace(
    DEEPSEEK_V32, model_type="glm_moe_dsa", class_name="GlmMoeDsaForCausalLM", config=_glm_config
)
MISTRAL4 = replace(
    DEEPSEEK_V2, model_type="mistral4", class_name="Mistral4ForCausalLM", config=_mistral4_config
)
