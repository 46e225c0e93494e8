"""Z-Image, whose files name the architecture `lumina2`."""

from weighbridge.checkpoint import Config
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families.transformer import (
    DiffusionFamily,
    Stack,
    equal_parts,
    head_count,
    rope_axes,
)
from weighbridge.formats.layouts.llama_cpp.rules import Rule

_QKV = equal_parts("attention.to_q", "attention.to_k", "attention.to_v")


def _same(name: str, shape: str, bias: bool = False) -> Rule:
    return Rule(name, name, shape, bias=bias)


_BLOCK = [
    Rule("attention.qkv", _QKV, "3*hidden hidden"),
    Rule("attention.out", "attention.to_out.0", "hidden hidden"),
    Rule("attention.q_norm", "attention.norm_q", "head"),
    Rule("attention.k_norm", "attention.norm_k", "head"),
    _same("feed_forward.w1", "ffn hidden"),
    _same("feed_forward.w2", "hidden ffn"),
    _same("feed_forward.w3", "ffn hidden"),
    *(_same(f"{part}_norm{index}", "hidden") for part in ("attention", "ffn") for index in (1, 2)),
]
_MODULATED_BLOCK = [*_BLOCK, _same("adaLN_modulation.0", "4*hidden time", bias=True)]


def _config(facts: Facts) -> Config:
    sizes, heads = facts.sizes, head_count(facts)
    if sizes["noise_refiner"] != sizes["context_refiner"]:
        facts.unsettled.append("its two refiners differ in depth")
    return {
        "in_channels": sizes["channels"],
        "dim": sizes["hidden"],
        "n_layers": sizes["layers"],
        "n_refiner_layers": sizes["noise_refiner"],
        "n_heads": heads,
        "n_kv_heads": heads,
        "qk_norm": True,
        "cap_feat_dim": sizes["text"],
        **facts.usual(all_patch_size=[2], all_f_patch_size=[1], axes_lens=[1536, 512, 512]),
        **facts.usual(norm_eps=1e-5, rope_theta=256.0, t_scale=1000.0),
        **rope_axes(facts, "axes_dims", [32, 48, 48]),
    }


Z_IMAGE = DiffusionFamily(
    "ZImageTransformer2DModel",
    marks=["cap_pad_token", "cap_embedder.1.weight"],
    outside=[
        Rule("x_embedder", "all_x_embedder.2-1", "hidden 4*channels", bias=True),
        Rule("x_pad_token", "x_pad_token", "1 hidden", bare=True),
        Rule("cap_pad_token", "cap_pad_token", "1 hidden", bare=True),
        _same("cap_embedder.0", "text"),
        _same("cap_embedder.1", "hidden text", bias=True),
        _same("t_embedder.mlp.0", "time_ffn 256", bias=True),
        _same("t_embedder.mlp.2", "time time_ffn", bias=True),
        *(
            Rule(f"final_layer.{name}", f"all_final_layer.2-1.{name}", shape, bias=True)
            for name, shape in (
                ("linear", "4*channels hidden"),
                ("adaLN_modulation.1", "hidden time"),
            )
        ),
    ],
    stacks=[
        Stack("noise_refiner", "noise_refiner", _MODULATED_BLOCK),
        Stack("context_refiner", "context_refiner", _BLOCK),
        Stack("layers", "layers", _MODULATED_BLOCK),
    ],
    config=_config,
    ignored=["norm_final.weight"],
)
