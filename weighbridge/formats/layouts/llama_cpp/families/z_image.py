"""Z-Image's files name the architecture `lumina2`."""

from weighbridge.checkpoint import Config
from weighbridge.families.fusion import FUSIONS
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families import transformer
from weighbridge.formats.layouts.llama_cpp.families.transformer import DiffusionFamily, head_count
from weighbridge.formats.layouts.llama_cpp.rules import Rule, same_names

_QKV = {f"attention.{layer}": "hidden" for layer in FUSIONS["to_qkv"]}
_FINAL, _MODULATION = "all_final_layer.2-1", "adaLN_modulation.1"
_BLOCK = [
    Rule("attention.qkv", _QKV, "3*hidden hidden"),
    Rule("attention.out", "attention.to_out.0", "hidden hidden"),
    Rule("attention.q_norm", "attention.norm_q", "head"),
    Rule("attention.k_norm", "attention.norm_k", "head"),
    *same_names("ffn hidden", "feed_forward.w1"),
    *same_names("hidden ffn", "feed_forward.w2"),
    *same_names("ffn hidden", "feed_forward.w3"),
    *same_names("hidden", "attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2"),
]
_MODULATED_BLOCK = [*_BLOCK, *same_names("4*hidden time", "adaLN_modulation.0", bias=True)]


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
        **transformer.rope_axes(facts, "axes_dims", [32, 48, 48]),
    }


Z_IMAGE = DiffusionFamily(
    "ZImageTransformer2DModel",
    marks=["cap_pad_token", "cap_embedder.1.weight"],
    outside=[
        Rule("x_embedder", "all_x_embedder.2-1", "hidden 4*channels", bias=True),
        Rule("x_pad_token", "x_pad_token", "1 hidden", bare=True),
        Rule("cap_pad_token", "cap_pad_token", "1 hidden", bare=True),
        *same_names("text", "cap_embedder.0"),
        *same_names("hidden text", "cap_embedder.1", bias=True),
        *same_names("time_ffn 256", "t_embedder.mlp.0", bias=True),
        *same_names("time time_ffn", "t_embedder.mlp.2", bias=True),
        Rule("final_layer.linear", f"{_FINAL}.linear", "4*channels hidden", bias=True),
        Rule(f"final_layer.{_MODULATION}", f"{_FINAL}.{_MODULATION}", "hidden time", bias=True),
    ],
    blocks={
        "noise_refiner": _MODULATED_BLOCK,
        "context_refiner": _BLOCK,
        "layers": _MODULATED_BLOCK,
    },
    config=_config,
    ignored=["norm_final.weight"],
)
