"""The towers of Gemma 3, which is a SigLIP, and of Gemma 4."""

from collections.abc import Mapping

import numpy as np

from weighbridge.checkpoint import Config, Tensor
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.rules import Renamer, Rule
from weighbridge.formats.layouts.llama_cpp.towers.tower import (
    Tower,
    Whole,
    normalization,
    vision_sizes,
)
from weighbridge.formats.layouts.llama_cpp.transforms import PickedColumns, subtract_one
from weighbridge.formats.schemes.ggml import reshape

_SIGLIP = "vision_tower.vision_model"
_EPSILON = "vision.attention.layer_norm_epsilon"


def _unswap(renamer: Renamer, facts: Facts) -> None:
    """Until May 2025 the converter called the first layer of an MLP `down`, and the second `up`."""
    stored = renamer.unclaimed
    for layer in range(facts.sizes["layers"]):
        up, down = (f"v.blk.{layer}.ffn_{name}" for name in ("up", "down"))
        if (first := stored.get(f"{up}.weight")) and first.cols != facts.sizes["hidden"]:
            for suffix in (".weight", ".bias"):
                stored[up + suffix], stored[down + suffix] = map(
                    stored.take, (down + suffix, up + suffix)
                )


def _config_3(facts: Facts) -> Config:
    return {
        **facts.usual(mm_tokens_per_image=min(256, facts.sizes["positions"])),
        "vision_config": {
            "model_type": "siglip_vision_model",
            **vision_sizes(facts),
            "image_size": facts.metadata.count("vision.image_size"),
            "layer_norm_eps": facts.metadata.number(_EPSILON),
            "vision_use_head": False,
        },
    }


def _processor_3(facts: Facts) -> Config:
    side = facts.metadata.count("vision.image_size")
    return {
        "processor_class": "Gemma3Processor",
        "image_processor_type": "Gemma3ImageProcessor",
        "size": {"height": side, "width": side},
        **normalization(facts),
    }


GEMMA3 = Tower(
    {
        "gemma3": Whole(
            "gemma3",
            "Gemma3ForConditionalGeneration",
            "language_model.model.",
            "language_model.lm_head.",
        )
    },
    layer=[
        *(Rule(f"ln{n}", f"layer_norm{n}", "hidden", bias=True) for n in (1, 2)),
        *(
            Rule(f"attn_{x}", f"self_attn.{x}_proj", "hidden hidden", bias=True)
            for x in ("q", "k", "v", "out")
        ),
        Rule("ffn_up", "mlp.fc1", "ffn hidden", bias=True),
        Rule("ffn_down", "mlp.fc2", "hidden ffn", bias=True),
    ],
    outside=[
        Rule(
            "v.patch_embd",
            f"{_SIGLIP}.embeddings.patch_embedding",
            "hidden channels patch patch",
            bias=True,
        ),
        Rule("v.position_embd", f"{_SIGLIP}.embeddings.position_embedding", "positions hidden"),
        Rule("v.post_ln", f"{_SIGLIP}.post_layernorm", "hidden", bias=True),
        Rule("mm.soft_emb_norm", "multi_modal_projector.mm_soft_emb_norm", "hidden", subtract_one),
        Rule(
            "mm.input_projection.weight",
            "multi_modal_projector.mm_input_projection_weight",
            "hidden text",
            bare=True,
        ),
    ],
    layers_name=f"{_SIGLIP}.encoder.layers",
    config=_config_3,
    processor=_processor_3,
    tokens={
        "boi_token_index": "<start_of_image>",
        "eoi_token_index": "<end_of_image>",
        "image_token_index": "<image_soft_token>",
    },
    prepare=_unswap,
)


def _by_pixel(tensor: Tensor, sizes: Mapping[str, int]) -> Tensor:
    """llama.cpp makes a convolution of a linear layer that takes a patch's pixels one by one."""
    flat = reshape(tensor, (tensor.shape[0], tensor.rows * tensor.cols // tensor.shape[0]))
    return PickedColumns(flat, np.arange(flat.cols).reshape(sizes["channels"], -1).T.reshape(-1))


def _number(tensor: Tensor, sizes: Mapping[str, int]) -> Tensor:
    return reshape(tensor, ())


def _clipped(stored: str, module: str, shape: str) -> list[Rule]:
    """In the smaller models, each linear layer has bounds for what goes in and what comes out."""
    bounds = (f"{side}_{end}" for side in ("input", "output") for end in ("min", "max"))
    return [
        Rule(stored, f"{module}.linear", shape),
        *(
            Rule(f"{stored}.{bound}", f"{module}.{bound}", "1", _number, when="clips", bare=True)
            for bound in bounds
        ),
    ]


def _config_4(facts: Facts) -> Config:
    sizes = facts.sizes
    return {
        "audio_config": None,
        "vision_config": {
            "model_type": "gemma4_vision",
            **vision_sizes(facts),
            "head_dim": sizes["head"],
            "num_key_value_heads": sizes["kv_heads"],
            "position_embedding_size": sizes["positions"],
            "rms_norm_eps": facts.metadata.number(_EPSILON),
            "use_clipped_linears": facts.flags["clips"],
            "standardize": facts.flags["standardizes"],
            **facts.usual(pooling_kernel_size=3),
        },
    }


_TOWER = "model.vision_tower"
_NORMS_4 = {
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}

GEMMA4 = Tower(
    {"gemma4": Whole("gemma4", "Gemma4ForConditionalGeneration")},
    layer=[
        *(Rule(*names, "hidden") for names in _NORMS_4.items()),
        *(Rule(f"attn_{x}_norm", f"self_attn.{x}_norm", "head") for x in "qk"),
        *_clipped("attn_q", "self_attn.q_proj", "heads*head hidden"),
        *_clipped("attn_k", "self_attn.k_proj", "kv_heads*head hidden"),
        *_clipped("attn_v", "self_attn.v_proj", "kv_heads*head hidden"),
        *_clipped("attn_out", "self_attn.o_proj", "hidden heads*head"),
        *_clipped("ffn_gate", "mlp.gate_proj", "ffn hidden"),
        *_clipped("ffn_up", "mlp.up_proj", "ffn hidden"),
        *_clipped("ffn_down", "mlp.down_proj", "hidden ffn"),
    ],
    outside=[
        Rule(
            "v.patch_embd",
            f"{_TOWER}.patch_embedder.input_proj",
            "hidden channels patch patch",
            _by_pixel,
        ),
        Rule(
            "v.position_embd.weight",
            f"{_TOWER}.patch_embedder.position_embedding_table",
            "2 positions hidden",
            bare=True,
        ),
        *(
            Rule(f"v.std_{x}", f"{_TOWER}.std_{x}", "hidden", when="standardizes", bare=True)
            for x in ("bias", "scale")
        ),
        Rule("mm.input_projection", "model.embed_vision.embedding_projection", "text hidden"),
    ],
    layers_name=f"{_TOWER}.encoder.layers",
    config=_config_4,
    processor=lambda facts: {
        "processor_class": "Gemma4Processor",
        "image_processor_type": "Gemma4ImageProcessor",
        "patch_size": facts.sizes["patch"],
    },
    tokens={"boi_token_id": "<|image>", "eoi_token_id": "<image|>", "image_token_id": "<|image|>"},
)
