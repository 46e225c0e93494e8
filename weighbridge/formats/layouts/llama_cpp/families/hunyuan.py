"""Tencent's Hy3."""

from dataclasses import replace

from weighbridge.checkpoint import Config
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families import decoder
from weighbridge.formats.layouts.llama_cpp.families.decoder import NORMS, LanguageFamily, mlp

_ROUTER, *_EXPERTS = decoder.experts()


def _config(facts: Facts) -> Config:
    sizes, metadata = facts.sizes, facts.metadata
    if not metadata.flag("expert_weights_norm", True):
        facts.unsettled.append("its routers' weights are not normalized, as the family's are")
    config = decoder.llama_config(facts) | decoder.sigmoid_routing(facts, "num_experts")
    dense = decoder.leading_dense_layers(facts)
    return config | {
        "moe_intermediate_size": sizes["expert_ffn"],
        "expert_hidden_dim": sizes["expert_ffn"],
        "num_shared_experts": sizes["shared"],
        "router_scaling_factor": metadata.number("expert_weights_scale", 1.0),
        "first_k_dense_replace": dense,
        "mlp_layer_types": ["dense"] * dense + ["sparse"] * (sizes["layers"] - dense),
        "qk_norm": True,
        "route_norm": True,
    }


HY_V3 = LanguageFamily(
    "hy_v3",
    "HYV3ForCausalLM",
    _config,
    layer=[*NORMS, *decoder.attention(), *decoder.head_norms()],
    dense=mlp(),
    sparse=[
        replace(_ROUTER, name="mlp.router.gate"),
        *_EXPERTS,
        *mlp("_shexp", "mlp.shared_mlp", "shared*expert_ffn"),
        decoder.router_bias("mlp.expert_bias", "exp_probs_b"),
    ],
)
