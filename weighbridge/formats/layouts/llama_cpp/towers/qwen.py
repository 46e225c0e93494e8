"""The towers of Qwen2.5-VL, and of Qwen3-VL, which Qwen 3.5 and later have too."""

import math

from weighbridge.checkpoint import Config
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.rules import Renamer, Rule
from weighbridge.formats.layouts.llama_cpp.towers.tower import Tower, Whole, normalization
from weighbridge.formats.layouts.llama_cpp.transforms import alternate
from weighbridge.formats.schemes.ggml import reshape, stack_matrices

_FRAMES = 2
_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}


def _join_frames(renamer: Renamer) -> None:
    """llama.cpp has a convolution for each of a patch's two frames."""
    stored, name = renamer.unclaimed, "v.patch_embd.weight"
    first, second = stored.take(name), stored.take(f"{name}.1")
    if len(first.shape) != 4 or first.shape != second.shape or 0 in first.shape:
        raise renamer.wrong_shape(second, f"four axes, and the shape of {name}")
    shape = (*first.shape[:2], _FRAMES, *first.shape[2:])
    stored[name] = alternate(first, second, shape, math.prod(first.shape[2:]))


def _prepare_2_5(renamer: Renamer, facts: Facts) -> None:
    _join_frames(renamer)
    for layer in range(facts.sizes["layers"]):
        for suffix in ("weight", "bias"):
            parts = [renamer.unclaimed.take(f"v.blk.{layer}.attn_{x}.{suffix}") for x in "qkv"]
            if len({part.shape for part in parts}) > 1:
                raise renamer.wrong_shape(parts[0], "the shape of its keys and values")
            name, shape = f"v.blk.{layer}.attn_qkv.{suffix}", parts[0].shape
            joined = stack_matrices(name, parts)
            renamer.unclaimed[name] = reshape(joined, (3 * shape[0], *shape[1:]))


def _deep_layers(facts: Facts) -> list[int]:
    flags = facts.metadata.numbers("vision.is_deepstack_layers", facts.sizes["layers"], [])
    return [layer for layer, flag in enumerate(flags) if flag]


def _prepare_3(renamer: Renamer, facts: Facts) -> None:
    _join_frames(renamer)
    rules = [
        Rule("norm", "norm", "merged", bias=True),
        Rule("fc1", "linear_fc1", "merged merged", bias=True),
        Rule("fc2", "linear_fc2", "text merged", bias=True),
    ]
    for place, layer in enumerate(_deep_layers(facts)):
        renamer.apply(
            rules, f"v.deepstack.{layer}.", f"model.visual.deepstack_merger_list.{place}."
        )


def _shared(facts: Facts) -> Config:
    sizes = facts.sizes
    return {
        "depth": sizes["layers"],
        "hidden_size": sizes["hidden"],
        "intermediate_size": sizes["ffn"],
        "num_heads": sizes["heads"],
        "in_channels": sizes["channels"],
        "patch_size": sizes["patch"],
        "spatial_merge_size": math.isqrt(sizes["merged"] // sizes["hidden"]),
        "temporal_patch_size": _FRAMES,
        "out_hidden_size": sizes["text"],
    }


def _config_2_5(facts: Facts) -> Config:
    period, layers = facts.metadata.count("vision.n_wa_pattern"), facts.sizes["layers"]
    own = facts.usual(hidden_act="silu", window_size=112, tokens_per_second=2)
    own["fullatt_block_indexes"] = list(range(period - 1, layers, period))
    return {"vision_config": _shared(facts) | own}


def _config_3(facts: Facts) -> Config:
    own = facts.usual(hidden_act="gelu_pytorch_tanh") | {
        "num_position_embeddings": facts.sizes["positions"],
        "deepstack_visual_indexes": _deep_layers(facts),
    }
    return {"vision_config": _shared(facts) | own}


def _processor(facts: Facts, name: str, least_pixels: int, most_pixels: int) -> Config:
    least = facts.metadata.count("vision.image_min_pixels", least_pixels)
    most = facts.metadata.count("vision.image_max_pixels", most_pixels)
    return {
        "processor_class": name,
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {"shortest_edge": least, "longest_edge": most},
        "patch_size": facts.sizes["patch"],
        "merge_size": _shared(facts)["spatial_merge_size"],
        "temporal_patch_size": _FRAMES,
        **normalization(facts),
    }


_ATTENTION = [
    Rule("attn_qkv", "attn.qkv", "3*hidden hidden", bias=True),
    Rule("attn_out", "attn.proj", "hidden hidden", bias=True),
]
_PATCHES = "hidden channels 2 patch patch"

QWEN2_5_VL = Tower(
    {
        "qwen2vl": Whole(
            "qwen2_5_vl",
            "Qwen2_5_VLForConditionalGeneration",
            "model.",
            text_type="qwen2_5_vl_text",
        )
    },
    layer=[
        *_ATTENTION,
        *(Rule(f"ln{n}", f"norm{n}", "hidden") for n in (1, 2)),
        *(Rule(f"ffn_{x}", f"mlp.{x}_proj", "ffn hidden", bias=True) for x in ("gate", "up")),
        Rule("ffn_down", "mlp.down_proj", "hidden ffn", bias=True),
    ],
    outside=[
        Rule("v.patch_embd", "visual.patch_embed.proj", _PATCHES),
        Rule("v.post_ln", "visual.merger.ln_q", "hidden"),
        Rule("mm.0", "visual.merger.mlp.0", "merged merged", bias=True),
        Rule("mm.2", "visual.merger.mlp.2", "text merged", bias=True),
    ],
    layers_name="visual.blocks",
    config=_config_2_5,
    processor=lambda facts: _processor(facts, "Qwen2_5_VLProcessor", 3136, 12845056),
    tokens=_TOKENS,
    prepare=_prepare_2_5,
)
QWEN3_VL = Tower(
    {
        "qwen3vl": Whole("qwen3_vl", "Qwen3VLForConditionalGeneration", text_type="qwen3_vl_text"),
        "qwen3vlmoe": Whole(
            "qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", text_type="qwen3_vl_moe_text"
        ),
        "qwen35": Whole("qwen3_5", "Qwen3_5ForConditionalGeneration"),
        "qwen35moe": Whole("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),
    },
    layer=[
        *_ATTENTION,
        *(Rule(f"ln{n}", f"norm{n}", "hidden", bias=True) for n in (1, 2)),
        Rule("ffn_up", "mlp.linear_fc1", "ffn hidden", bias=True),
        Rule("ffn_down", "mlp.linear_fc2", "hidden ffn", bias=True),
    ],
    outside=[
        Rule("v.patch_embd", "model.visual.patch_embed.proj", _PATCHES, bias=True),
        Rule("v.position_embd", "model.visual.pos_embed", "positions hidden"),
        Rule("v.post_ln", "model.visual.merger.norm", "hidden", bias=True),
        Rule("mm.0", "model.visual.merger.linear_fc1", "merged merged", bias=True),
        Rule("mm.2", "model.visual.merger.linear_fc2", "text merged", bias=True),
    ],
    layers_name="model.visual.blocks",
    config=_config_3,
    processor=lambda facts: _processor(facts, "Qwen3VLProcessor", 65536, 16777216),
    tokens=_TOKENS,
    prepare=_prepare_3,
    interleaves_positions=True,
)
