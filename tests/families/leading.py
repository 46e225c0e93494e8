"""The leading families of models, each as a tiny model in the form in which it is published."""

from collections.abc import Callable
from typing import NamedTuple

from tests.conformance.models import write_model
from tests.families import releases, vocabularies
from tests.families.releases import bf16, block_fp8

FORMS = {
    bf16: "BF16",
    block_fp8: "FP8 in blocks",
    releases.static_fp8: "FP8 per tensor",
    releases.fp8_with_fp4_experts: "FP8, MXFP4 experts",
    releases.deepseek_v41: "FP8, MXFP4 experts",
    releases.gpt_oss_mxfp4: "MXFP4 experts",
    releases.int4_experts: "INT4 experts",
    releases.kimi_k3: "MXFP4 experts",
    releases.mxfp8: "MXFP8",
}


class Tiny(NamedTuple):
    model: str
    """This is its name in the conformance suite."""
    store: Callable = bf16
    four_bits: str = "nvfp4"
    splitting: str | None = None
    """It comes back from GGUF, where its tokenizer's way of cutting text has this name."""
    has_tower: bool = False
    """Its tower comes back from an mmproj file."""
    runs: bool = True
    changes: dict = {}  # noqa: RUF012


_QWEN_TOKENS = {
    f"{setting}_token_id": vocabularies.id_of(f"<|{token}|>")
    for setting, token in zip(
        ("image", "video", "vision_start", "vision_end"),
        ("image_pad", "video_pad", "vision_start", "vision_end"),
        strict=True,
    )
}
# The converter knows a projector's third layer only if the tower has that many.
_QWEN = _QWEN_TOKENS | {"vision_config": {"depth": 4}}
_QWEN_2_5 = _QWEN | {"vision_config": {"depth": 4, "fullatt_block_indexes": [1, 3]}}
_PIXTRAL = {
    "image_token_index": vocabularies.id_of("[IMG]"),
    "vision_config": {"num_hidden_layers": 3},
}
_GEMMA_TOKENS = {
    "image_token_id": "<|image|>",
    "boi_token_id": "<|image>",
    "eoi_token_id": "<image|>",
}
_GEMMA = {setting: vocabularies.id_of(token) for setting, token in _GEMMA_TOKENS.items()}
_GEMMA_E4B = {
    "vision_config": {"num_key_value_heads": 2, "use_clipped_linears": True},
    "text_config": {
        "vocab_size": vocabularies.SIZE,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
}
_GEMMA_A4B = {
    "vision_config": {"num_key_value_heads": 2, "standardize": True},
    "text_config": {"vocab_size": vocabularies.SIZE, "num_global_key_value_heads": 1},
}
_KIMI = {"text_config": {"n_group": 1, "routed_scaling_factor": 2.827}}

FAMILIES = {
    "Qwen3.5 to 3.8, MoE": [
        Tiny("qwen3_5_moe+draft", bf16, "nvfp4", "qwen35", True, changes=_QWEN)
    ],
    "Qwen3.5 to 3.8, dense": [
        Tiny("qwen3_5+draft", block_fp8, "int4", "qwen35", True, changes=_QWEN)
    ],
    "DeepSeek V4": [Tiny("deepseek_v4", releases.fp8_with_fp4_experts)],
    "DeepSeek V4.1": [Tiny("deepseek_v4", releases.deepseek_v41, "mxfp4", runs=False)],
    "Gemma 4 26B-A4B": [
        Tiny("gemma4+experts", bf16, "nvfp4", "gemma4", True, changes=_GEMMA | _GEMMA_A4B)
    ],
    "Gemma 4, dense": [Tiny("gemma4", bf16, "int4", "gemma4", True, changes=_GEMMA | _GEMMA_E4B)],
    "GLM-5 to 5.3": [Tiny("glm_moe_dsa", block_fp8, "nvfp4", "glm4")],
    "GLM-5.3-Flash": [Tiny("glm5_next")],
    "Kimi K2.5 to 2.7": [Tiny("kimi_k25", releases.int4_experts, "int4", "kimi-k2", changes=_KIMI)],
    "Kimi K3": [Tiny("kimi_linear", releases.kimi_k3, "mxfp4", runs=False)],
    "Qwen3, dense and MoE": [
        Tiny("qwen3", bf16, "int4", "qwen2"),
        Tiny("qwen3_moe", block_fp8, "nvfp4", "qwen2", changes={"norm_topk_prob": True}),
    ],
    "gpt-oss": [Tiny("gpt_oss", releases.gpt_oss_mxfp4, "mxfp4", "gpt-4o")],
    "MiniMax M3": [Tiny("minimax_m3_vl", releases.mxfp8, "int4")],
    "MiniMax M2": [Tiny("minimax_m2", block_fp8, "nvfp4", "minimax-m2")],
    "MiMo V2 Flash": [Tiny("mimo_v2_flash", block_fp8)],
    "Hy3, Hy4": [Tiny("hy_v3", block_fp8, "nvfp4", "hunyuan-dense"), Tiny("hy_v4")],
    "Qwen3-VL, Qwen3-VL MoE, Qwen2.5-VL": [
        Tiny("qwen3_vl", block_fp8, "int4", "qwen2", True, changes=_QWEN),
        Tiny("qwen3_vl_moe", bf16, "nvfp4", "qwen2", True, changes=_QWEN),
        Tiny("qwen2_5_vl", bf16, "int4", "qwen2", True, changes=_QWEN_2_5),
    ],
    "Llama 3": [Tiny("llama", bf16, "int4", "llama-bpe")],
    "Nemotron 3": [Tiny("nemotron_h", bf16, "nvfp4", "pixtral")],
    "Qwen3.8-Flash-Next": [Tiny("qwen4_exp", changes=_QWEN_TOKENS)],
    "DeepSeek V3, R1, V3.2": [
        Tiny("deepseek_v3+draft", block_fp8, "nvfp4", "deepseek-v3"),
        Tiny("deepseek_v32", block_fp8, "int4", "deepseek-v3"),
    ],
    "Ministral 3, Mistral Small 4": [
        Tiny("mistral3+ministral", releases.static_fp8, "int4", "tekken", True, changes=_PIXTRAL),
        Tiny("mistral3+small4", releases.static_fp8, "nvfp4", "tekken", True, changes=_PIXTRAL),
    ],
    "Muse Glimmer": [Tiny("muse_glimmer")],
    "Step 3.7": [Tiny("step3p7", block_fp8)],
    "GLM-4.5 to 4.7": [Tiny("glm4_moe+draft", block_fp8, "nvfp4", "glm4")],
}
TINY = {f"{tiny.model}-{tiny.store.__name__}": tiny for own in FAMILIES.values() for tiny in own}


def write_plain(folder, tiny):
    write_model(folder, tiny.model, **tiny.changes)
    vocabularies.write_vocabulary(folder, tiny.splitting or "qwen2")
    if tiny.model == "kimi_k25":  # transformers spells the class otherwise than its makers do.
        releases.rewrite(folder, lambda *_: None, architectures=["KimiK25ForConditionalGeneration"])
    return folder


def write_published(folder, tiny):
    tiny.store(write_plain(folder, tiny))
    return folder
