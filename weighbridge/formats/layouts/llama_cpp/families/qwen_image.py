"""Qwen-Image, which is stored under diffusers' names already."""

from weighbridge.checkpoint import Config
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families.transformer import (
    DiffusionFamily,
    Stack,
    head_count,
    rope_axes,
)
from weighbridge.formats.layouts.llama_cpp.rules import Rule

# An empty tensor, by which ComfyUI tells the later editing models from the others.
_ZERO_TIMESTEP = "__index_timestep_zero__"


def _same(shape: str, *names: str) -> list[Rule]:
    return [Rule(name, name, shape, bias=" " in shape) for name in names]


def _config(facts: Facts) -> Config:
    sizes = facts.sizes
    return {
        **facts.usual(patch_size=2),
        "in_channels": sizes["inputs"],
        "out_channels": sizes["outputs"],
        "num_layers": sizes["transformer_blocks"],
        "attention_head_dim": sizes["head"],
        "num_attention_heads": head_count(facts),
        "joint_attention_dim": sizes["text"],
        "zero_cond_t": facts.infer(
            "zero_cond_t", facts.flags[_ZERO_TIMESTEP], f"only the tensor {_ZERO_TIMESTEP} shows it"
        ),
        **rope_axes(facts, "axes_dims_rope", [16, 56, 56]),
    }


QWEN_IMAGE = DiffusionFamily(
    "QwenImageTransformer2DModel",
    marks=["txt_norm.weight", "transformer_blocks.0.img_mod.1.weight"],
    outside=[
        *_same("hidden inputs", "img_in"),
        *_same("hidden text", "txt_in"),
        *_same("text", "txt_norm"),
        *_same("hidden 256", "time_text_embed.timestep_embedder.linear_1"),
        *_same("hidden hidden", "time_text_embed.timestep_embedder.linear_2"),
        *_same("2*hidden hidden", "norm_out.linear"),
        *_same("4*outputs hidden", "proj_out"),
    ],
    stacks=[
        Stack(
            "transformer_blocks",
            "transformer_blocks",
            [
                *_same("6*hidden hidden", "img_mod.1", "txt_mod.1"),
                *_same("hidden hidden", *(f"attn.to_{part}" for part in "qkv")),
                *_same("hidden hidden", *(f"attn.add_{part}_proj" for part in "qkv")),
                *_same("hidden hidden", "attn.to_out.0", "attn.to_add_out"),
                *_same("head", *(f"attn.norm_{part}" for part in ("q", "k", "added_q", "added_k"))),
                *_same("4*hidden hidden", "img_mlp.net.0.proj", "txt_mlp.net.0.proj"),
                *_same("hidden 4*hidden", "img_mlp.net.2", "txt_mlp.net.2"),
            ],
        )
    ],
    config=_config,
    ignored=[_ZERO_TIMESTEP],
)
