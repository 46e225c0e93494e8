"""Qwen-Image is stored under diffusers' names already."""

from functools import partial

from weighbridge.checkpoint import Config
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families import transformer
from weighbridge.formats.layouts.llama_cpp.families.transformer import DiffusionFamily, head_count
from weighbridge.formats.layouts.llama_cpp.rules import same_names

# An empty tensor, by which ComfyUI tells the later editing models from the others.
_ZERO_TIMESTEP = "__index_timestep_zero__"
_linear = partial(same_names, bias=True)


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
        **transformer.rope_axes(facts, "axes_dims_rope", [16, 56, 56]),
    }


QWEN_IMAGE = DiffusionFamily(
    "QwenImageTransformer2DModel",
    marks=["txt_norm.weight", "transformer_blocks.0.img_mod.1.weight"],
    outside=[
        *_linear("hidden inputs", "img_in"),
        *_linear("hidden text", "txt_in"),
        *same_names("text", "txt_norm"),
        *_linear("hidden 256", "time_text_embed.timestep_embedder.linear_1"),
        *_linear("hidden hidden", "time_text_embed.timestep_embedder.linear_2"),
        *_linear("2*hidden hidden", "norm_out.linear"),
        *_linear("4*outputs hidden", "proj_out"),
    ],
    blocks={
        "transformer_blocks": [
            *_linear("6*hidden hidden", "img_mod.1", "txt_mod.1"),
            *_linear("hidden hidden", "attn.to_q", "attn.to_k", "attn.to_v"),
            *_linear("hidden hidden", "attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
            *_linear("hidden hidden", "attn.to_out.0", "attn.to_add_out"),
            *same_names("head", *(f"attn.norm_{x}" for x in ("q", "k", "added_q", "added_k"))),
            *_linear("4*hidden hidden", "img_mlp.net.0.proj", "txt_mlp.net.0.proj"),
            *_linear("hidden 4*hidden", "img_mlp.net.2", "txt_mlp.net.2"),
        ]
    },
    config=_config,
    ignored=[_ZERO_TIMESTEP],
)
