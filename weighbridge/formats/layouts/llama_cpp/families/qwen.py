"""Qwen 2 and 3, dense or with experts, store their heads as transformers has them."""

from dataclasses import replace
from functools import partial

from weighbridge.checkpoint import Config
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families import decoder
from weighbridge.formats.layouts.llama_cpp.families.decoder import NORMS, LanguageFamily, mlp
from weighbridge.formats.layouts.llama_cpp.rules import Rule

_QWEN2_LAYER = [*NORMS, *decoder.attention(bias=True, output_bias=False)]
_QWEN3_LAYER = [*NORMS, *decoder.attention(), *decoder.head_norms()]


def _dense(facts: Facts) -> Config:
    # On text alone, a vision model's three kinds of position are all the same.
    facts.metadata.ignore("rope.dimension_sections", "n_deepstack_layers")
    return decoder.llama_config(facts) | facts.usual(use_sliding_window=False)


def _sparse(facts: Facts, normalizes: bool) -> Config:
    sizes = facts.sizes
    shared = sizes.get("shared_ffn")
    return {
        **_dense(facts),
        **decoder.routing_config(facts, "num_experts"),
        "moe_intermediate_size": sizes["expert_ffn"],
        **({"shared_expert_intermediate_size": shared} if shared else {}),
        **facts.usual(norm_topk_prob=normalizes),
    }


QWEN2 = LanguageFamily("qwen2", "Qwen2ForCausalLM", _dense, _QWEN2_LAYER, mlp())
QWEN3 = LanguageFamily("qwen3", "Qwen3ForCausalLM", _dense, _QWEN3_LAYER, mlp())
QWEN2_MOE = LanguageFamily(
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    partial(_sparse, normalizes=False),
    layer=[*NORMS, *decoder.attention(bias="qkv_bias", output_bias=False)],
    sparse=[
        *decoder.experts(),
        *mlp("_shexp", "mlp.shared_expert", "shared_ffn"),
        Rule("ffn_gate_inp_shexp", "mlp.shared_expert_gate", "1 hidden"),
    ],
)
QWEN3_MOE = LanguageFamily(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    partial(_sparse, normalizes=True),
    _QWEN3_LAYER,
    sparse=decoder.experts(),
)


def _classifier(facts: Facts) -> Config:
    return _dense(facts) | decoder.labels_config(facts)


QWEN3_CLASSIFIER = replace(
    QWEN3,
    class_name="Qwen3ForSequenceClassification",
    config=_classifier,
    outside=[*decoder.ends()[:2], Rule("cls.output", "score", "labels hidden")],
)
