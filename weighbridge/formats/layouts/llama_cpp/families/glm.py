"""GLM-4, dense or with experts. GLM-5 has latent attention, and stands with DeepSeek."""

from weighbridge.checkpoint import Config
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families import decoder
from weighbridge.formats.layouts.llama_cpp.families.decoder import NORMS, LanguageFamily, mlp
from weighbridge.formats.layouts.llama_cpp.rules import Rule

_ATTENTION = decoder.attention(output_bias=False)


def _dense(facts: Facts) -> Config:
    usual = facts.usual(hidden_act="silu")
    return decoder.base_config(facts) | decoder.partial_rope_config(facts) | usual


def _sparse(facts: Facts) -> Config:
    return {
        **_dense(facts),
        **decoder.grouped_routing(facts),
        "n_shared_experts": facts.sizes["shared"],
        "first_k_dense_replace": decoder.leading_dense_layers(facts),
        "use_qk_norm": facts.flags["qk_norm"],
        "num_nextn_predict_layers": 0,
    }


GLM4 = LanguageFamily(
    "glm4",
    "Glm4ForCausalLM",
    _dense,
    layer=[
        *NORMS,
        Rule("post_attention_norm", "post_self_attn_layernorm", "hidden"),
        Rule("post_ffw_norm", "post_mlp_layernorm", "hidden"),
        *_ATTENTION,
    ],
    dense=[
        Rule("ffn_up", "mlp.gate_up_proj", "2*ffn hidden"),
        Rule("ffn_down", "mlp.down_proj", "hidden ffn"),
    ],
)
GLM4_MOE = LanguageFamily(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    _sparse,
    layer=[
        Rule("attn_norm", "input_layernorm", "hidden"),
        Rule("post_attention_norm", "post_attention_layernorm", "hidden"),
        *_ATTENTION,
        *(Rule(f"attn_{x}_norm", f"self_attn.{x}_norm", "head", when="qk_norm") for x in "qk"),
    ],
    dense=mlp(),
    sparse=[
        *decoder.experts(),
        *mlp("_shexp", "mlp.shared_experts", "shared*expert_ffn"),
        decoder.router_bias("mlp.gate.e_score_correction_bias"),
    ],
)
