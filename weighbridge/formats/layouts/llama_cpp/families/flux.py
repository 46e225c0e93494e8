"""Flux.1 and Flux.2 are stored under Black Forest Labs' names."""

from weighbridge.checkpoint import Config
from weighbridge.families.fusion import FUSIONS
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families import transformer
from weighbridge.formats.layouts.llama_cpp.families.transformer import DiffusionFamily, head_count
from weighbridge.formats.layouts.llama_cpp.rules import Rule
from weighbridge.formats.layouts.llama_cpp.transforms import swap_halves

_QKV = {f"attn.{layer}": "hidden" for layer in FUSIONS["to_qkv"]}
_TEXT_QKV = {f"attn.{layer}": "hidden" for layer in FUSIONS["add_kv_proj"]}
_BLOCKS = {"double_blocks": "transformer_blocks", "single_blocks": "single_transformer_blocks"}
_STREAMS = {"img": "ff", "txt": "ff_context"}


def _ends(bias: bool) -> list[Rule]:
    modulation = "final_layer.adaLN_modulation.1"
    return [
        Rule("img_in", "x_embedder", "hidden inputs", bias=bias),
        Rule("txt_in", "context_embedder", "hidden text", bias=bias),
        Rule(modulation, "norm_out.linear", "2*hidden hidden", swap_halves, bias),
        Rule("final_layer.linear", "proj_out", "outputs hidden", bias=bias),
    ]


def _embedder(
    stored: str, name: str, width: str, bias: bool, when: str | None = None
) -> list[Rule]:
    return [
        Rule(f"{stored}.in_layer", f"{name}.linear_1", f"hidden {width}", bias=bias, when=when),
        Rule(f"{stored}.out_layer", f"{name}.linear_2", "hidden hidden", bias=bias, when=when),
    ]


def _modulation(name: str, shape: str) -> Rule:
    return Rule(f"{name}.lin", f"{name}.linear", shape)


def _head_norms(stored: str, name: str) -> list[Rule]:
    return [Rule(f"{stored}.{side}_norm", f"{name}_{side[0]}", "head") for side in ("query", "key")]


def _joint_attention(bias: bool) -> list[Rule]:
    return [
        Rule("img_attn.qkv", _QKV, "3*hidden hidden", bias=bias),
        Rule("txt_attn.qkv", _TEXT_QKV, "3*hidden hidden", bias=bias),
        Rule("img_attn.proj", "attn.to_out.0", "hidden hidden", bias=bias),
        Rule("txt_attn.proj", "attn.to_add_out", "hidden hidden", bias=bias),
        *_head_norms("img_attn.norm", "attn.norm"),
        *_head_norms("txt_attn.norm", "attn.norm_added"),
    ]


def _mlps(first: str, second: str, rows: str, bias: bool) -> list[Rule]:
    return [
        Rule(f"{stream}_mlp.{index}", f"{module}.{name}", shape, bias=bias)
        for stream, module in _STREAMS.items()
        for index, name, shape in ((0, first, f"{rows} hidden"), (2, second, "hidden ffn"))
    ]


def _shared_config(facts: Facts) -> Config:
    sizes = facts.sizes
    return {
        "patch_size": 1,
        "in_channels": sizes["inputs"],
        "out_channels": None if sizes["outputs"] == sizes["inputs"] else sizes["outputs"],
        "num_layers": sizes["double_blocks"],
        "num_single_layers": sizes["single_blocks"],
        "attention_head_dim": sizes["head"],
        "num_attention_heads": head_count(facts),
        "joint_attention_dim": sizes["text"],
        "guidance_embeds": facts.flags["guided"],
    }


def _flux1_config(facts: Facts) -> Config:
    if facts.sizes["ffn"] != 4 * facts.sizes["hidden"]:
        facts.unsettled.append("diffusers' Flux.1 has feed-forward layers of another width")
    return {
        **_shared_config(facts),
        "pooled_projection_dim": facts.sizes["pooled"],
        **transformer.rope_axes(facts, "axes_dims_rope", [16, 56, 56]),
    }


def _flux2_config(facts: Facts) -> Config:
    sizes = facts.sizes
    if sizes["head"] % 8:
        facts.unsettled.append("its heads cannot be shared equally between four rotary axes")
    axes = facts.infer("axes_dims_rope", [sizes["head"] // 4] * 4, "Flux.2 has four equal axes")
    return {
        **_shared_config(facts),
        "timestep_guidance_channels": sizes["time"],
        "mlp_ratio": sizes["ffn"] / sizes["hidden"],
        "axes_dims_rope": axes,
        **facts.usual(rope_theta=2000, eps=1e-6),
    }


FLUX1 = DiffusionFamily(
    "FluxTransformer2DModel",
    marks=["double_blocks.0.img_mod.lin.weight", "vector_in.in_layer.weight"],
    outside=[
        *_ends(bias=True),
        *_embedder("time_in", "time_text_embed.timestep_embedder", "256", True),
        *_embedder("guidance_in", "time_text_embed.guidance_embedder", "256", True, "guided"),
        *_embedder("vector_in", "time_text_embed.text_embedder", "pooled", True),
    ],
    blocks={
        "double_blocks": [
            Rule("img_mod.lin", "norm1.linear", "6*hidden hidden", bias=True),
            Rule("txt_mod.lin", "norm1_context.linear", "6*hidden hidden", bias=True),
            *_joint_attention(bias=True),
            *_mlps("net.0.proj", "net.2", "ffn", bias=True),
        ],
        "single_blocks": [
            Rule("modulation.lin", "norm.linear", "3*hidden hidden", bias=True),
            Rule("linear1", _QKV | {"proj_mlp": "ffn"}, "3*hidden+ffn hidden", bias=True),
            Rule("linear2", "proj_out", "hidden hidden+ffn", bias=True),
            *_head_norms("norm", "attn.norm"),
        ],
    },
    renamed=_BLOCKS,
    config=_flux1_config,
)

FLUX2 = DiffusionFamily(
    "Flux2Transformer2DModel",
    marks=["double_stream_modulation_img.lin.weight"],
    outside=[
        *_ends(bias=False),
        *_embedder("time_in", "time_guidance_embed.timestep_embedder", "time", False),
        *_embedder("guidance_in", "time_guidance_embed.guidance_embedder", "time", False, "guided"),
        _modulation("double_stream_modulation_img", "6*hidden hidden"),
        _modulation("double_stream_modulation_txt", "6*hidden hidden"),
        _modulation("single_stream_modulation", "3*hidden hidden"),
    ],
    blocks={
        "double_blocks": [
            *_joint_attention(bias=False),
            *_mlps("linear_in", "linear_out", "2*ffn", bias=False),
        ],
        "single_blocks": [
            Rule("linear1", "attn.to_qkv_mlp_proj", "3*hidden+2*ffn hidden"),
            Rule("linear2", "attn.to_out", "hidden hidden+ffn"),
            *_head_norms("norm", "attn.norm"),
        ],
    },
    renamed=_BLOCKS,
    config=_flux2_config,
)
