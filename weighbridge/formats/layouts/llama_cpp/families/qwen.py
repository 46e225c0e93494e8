"""Qwen 2 and 3, dense or with experts. Their heads are stored as transformers has them."""

from functools import partial

from weighbridge.checkpoint import Config
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families.decoder import (
    NORMS,
    LanguageFamily,
    attention,
    experts,
    head_norms,
    llama_config,
    mlp,
    routing_config,
)
from weighbridge.formats.layouts.llama_cpp.rules import Rule

_QWEN3_LAYER = [*NORMS, *attention(), *head_norms()]


def _dense(facts: Facts) -> Config:
    return llama_config(facts) | facts.usual(use_sliding_window=False)


def _sparse(facts: Facts, normalizes: bool) -> Config:
    sizes = facts.sizes
    shared = sizes.get("shared_ffn")
    return {
        **_dense(facts),
        **routing_config(facts, "num_experts"),
        "moe_intermediate_size": sizes["expert_ffn"],
        **({"shared_expert_intermediate_size": shared} if shared else {}),
        **facts.usual(norm_topk_prob=normalizes),
    }


QWEN2 = LanguageFamily(
    "qwen2", "Qwen2ForCausalLM", _dense, [*NORMS, *attention(bias=True, output_bias=False)], mlp()
)
QWEN3 = LanguageFamily("qwen3", "Qwen3ForCausalLM", _dense, _QWEN3_LAYER, mlp())
QWEN2_MOE = LanguageFamily(
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    partial(_sparse, normalizes=False),
    layer=[*NORMS, *attention(bias="qkv_bias", output_bias=False)],
    sparse=[
        *experts(),
        *mlp("_shexp", "mlp.shared_expert", "shared_ffn"),
        Rule("ffn_gate_inp_shexp", "mlp.shared_expert_gate", "1 hidden"),
    ],
)
QWEN3_MOE = LanguageFamily(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    partial(_sparse, normalizes=True),
    _QWEN3_LAYER,
    sparse=experts(),
)
