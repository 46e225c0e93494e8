"""The tower of Mistral 3 and its successors."""

import math

from weighbridge.checkpoint import Config
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.rules import Renamer, Rule
from weighbridge.formats.layouts.llama_cpp.towers.tower import (
    Tower,
    Whole,
    normalization,
    vision_sizes,
)
from weighbridge.formats.layouts.llama_cpp.transforms import unpermute

_WHOLE = Whole(
    "mistral3",
    "Mistral3ForConditionalGeneration",
    "language_model.model.",
    "language_model.lm_head.",
)
_PROJECTOR = "multi_modal_projector"


def _prepare(renamer: Renamer, facts: Facts) -> None:
    renamer.sizes["head"] = renamer.sizes["hidden"] // renamer.sizes["heads"]
    renamer.unclaimed.pop("v.token_embd.img_break", None)  # It repeats a row of the embedding.


def _merge_size(facts: Facts) -> int:
    return math.isqrt(facts.sizes["merged"] // facts.sizes["hidden"])


def _config(facts: Facts) -> Config:
    return {
        "spatial_merge_size": _merge_size(facts),
        "multimodal_projector_bias": facts.flags["projector_has_bias"],
        **facts.usual(projector_hidden_act="gelu", vision_feature_layer=-1),
        "vision_config": {
            "model_type": "pixtral",
            **vision_sizes(facts),
            "head_dim": facts.sizes["head"],
            "image_size": facts.metadata.count("vision.image_size"),
            "hidden_act": "gelu" if facts.metadata.flag("use_gelu", False) else "silu",
            **facts.usual(rope_theta=10000.0),
        },
    }


def _processor(facts: Facts) -> Config:
    return {
        "processor_class": "PixtralProcessor",
        "image_processor_type": "PixtralImageProcessor",
        "size": {"longest_edge": facts.metadata.count("vision.image_size")},
        "patch_size": facts.sizes["patch"],
        **normalization(facts),
    }


PIXTRAL = Tower(
    dict.fromkeys(("mistral3", "mistral4", "llama"), _WHOLE),
    layer=[
        Rule("ln1", "attention_norm", "hidden"),
        Rule("ln2", "ffn_norm", "hidden"),
        *(Rule(f"attn_{x}", f"attention.{x}_proj", "heads*head hidden", unpermute) for x in "qk"),
        Rule("attn_v", "attention.v_proj", "hidden hidden"),
        Rule("attn_out", "attention.o_proj", "hidden hidden"),
        *(Rule(f"ffn_{x}", f"feed_forward.{x}_proj", "ffn hidden") for x in ("gate", "up")),
        Rule("ffn_down", "feed_forward.down_proj", "hidden ffn"),
    ],
    outside=[
        Rule("v.patch_embd", "vision_tower.patch_conv", "hidden channels patch patch"),
        Rule("v.pre_ln", "vision_tower.ln_pre", "hidden"),
        Rule("mm.input_norm", f"{_PROJECTOR}.norm", "hidden"),
        Rule("mm.patch_merger", f"{_PROJECTOR}.patch_merger.merging_layer", "hidden merged"),
        Rule("mm.1", f"{_PROJECTOR}.linear_1", "text hidden", bias="projector_has_bias"),
        Rule("mm.2", f"{_PROJECTOR}.linear_2", "text text", bias="projector_has_bias"),
    ],
    layers_name="vision_tower.transformer.layers",
    config=_config,
    processor=_processor,
    tokens={"image_token_index": "[IMG]"},
    prepare=_prepare,
)
