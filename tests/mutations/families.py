"""Tiny checkpoints of every kind of model, saved by the stock libraries with all their files."""

import json
from copy import deepcopy
from functools import cache

import diffusers
import tokenizers
import torch
import transformers

from weighbridge.runner.texts import calibration_text

SPECIAL = ["<pad>", "<s>", "</s>", "<|turn|>", "<|end|>", "<image>", "<boi>", "<eoi>", "<mask>"]
VOCABULARY = 320
IMAGE = SPECIAL.index("<image>")
CHAT = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

_IDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_BODY = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_TEXT = _IDS | _BODY | {"max_position_embeddings": 512}
_LLAMA = _TEXT | {"num_key_value_heads": 1, "head_dim": 16, "tie_word_embeddings": False}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_TOWER = _BODY | {"image_size": 28, "patch_size": 14}
_HALVES = _IDS | {"d_model": 32, "decoder_start_token_id": 1}
_HALVES |= {
    f"{half}_{key}": value
    for half in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 48}.items()
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "out_hidden_size": 32,
}
_QWEN_MARKS = {
    "image_token_id": IMAGE,
    "video_token_id": 8,
    "vision_start_token_id": 6,
    "vision_end_token_id": 7,
}
_SQUARE = {"size": {"height": 28, "width": 28}}

CAUSAL = {
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 16},
    "gemma2": _LLAMA | {"tie_word_embeddings": True},
    "gemma3_text": _LLAMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi3": _TEXT,
    "granite": _LLAMA | {"logits_scaling": 2.0},
    "gpt2": _TEXT | {"intermediate_size": None},
    "gpt_neox": _TEXT,
    "opt": _TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "mamba": _IDS | {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 8},
    "mixtral": _LLAMA | {"num_local_experts": 3},
    "qwen3_moe": _LLAMA | _EXPERTS | {"num_experts": 3},
    "deepseek_v3": _TEXT
    | _EXPERTS
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"q_lora_rank": 16, "kv_lora_rank": 16, "num_key_value_heads": 2}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
}
VISION_LANGUAGE = {
    "llava": {
        "text_config": _LLAMA | {"model_type": "llama"},
        "vision_config": _TOWER | {"model_type": "clip_vision_model"},
        "vision_feature_layer": -1,
        "image_token_index": IMAGE,
    },
    "qwen2_5_vl": _QWEN_MARKS
    | {
        "text_config": _LLAMA | {"rope_parameters": _MROPE},
        "vision_config": _QWEN_TOWER | {"fullatt_block_indexes": [1]},
    },
    "qwen3_vl_moe": _QWEN_MARKS
    | {
        "text_config": _LLAMA | _EXPERTS | {"num_experts": 3, "rope_parameters": _MROPE},
        "vision_config": _QWEN_TOWER
        | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0], "patch_size": 14},
    },
    "gemma3": {
        "text_config": _LLAMA | {"tie_word_embeddings": True},
        "vision_config": _TOWER | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE,
        "boi_token_index": 6,
        "eoi_token_index": 7,
    },
    "idefics3": {
        "text_config": _LLAMA | {"model_type": "llama"},
        "vision_config": _TOWER,
        "scale_factor": 1,
        "image_token_id": IMAGE,
        "pad_token_id": 0,
    },
    "mistral3": {
        "text_config": _LLAMA | {"model_type": "mistral"},
        "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 56},
        "image_token_index": IMAGE,
    },
}
SEQ_TO_SEQ = {
    "t5": _IDS
    | {
        "d_model": 32,
        "d_kv": 16,
        "d_ff": 48,
        "num_layers": 2,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    },
    "bart": _HALVES | {"max_position_embeddings": 512},
}
SPEECH = {
    "whisper": _HALVES
    | {"num_mel_bins": 16, "max_source_positions": 50, "begin_suppress_tokens": [2]}
}
_DIT = {
    "attention_head_dim": 16,
    "num_attention_heads": 2,
    "joint_attention_dim": 32,
    "pooled_projection_dim": 16,
}
DIFFUSION = {
    "FluxTransformer2DModel": _DIT
    | {"in_channels": 8, "num_layers": 1, "num_single_layers": 2, "axes_dims_rope": (4, 6, 6)},
    "SD3Transformer2DModel": _DIT
    | {"in_channels": 4, "out_channels": 4, "num_layers": 2, "sample_size": 8}
    | {"caption_projection_dim": 32, "pos_embed_max_size": 8},
}
_CONVOLUTIONS = {"conv_dim": (16, 16), "conv_stride": (20, 16), "conv_kernel": (20, 16)}

# Each family's class in the stock library, and its settings.
FAMILIES = {
    **{name: ("AutoModelForCausalLM", each) for name, each in CAUSAL.items()},
    **{name: ("AutoModelForImageTextToText", each) for name, each in VISION_LANGUAGE.items()},
    **{name: ("AutoModelForSeq2SeqLM", each) for name, each in SEQ_TO_SEQ.items()},
    **{name: ("AutoModelForSpeechSeq2Seq", each) for name, each in SPEECH.items()},
    "bert": ("AutoModel", _TEXT),
    "roberta": ("AutoModelForSequenceClassification", _TEXT),
    "modernbert": ("AutoModelForMaskedLM", _TEXT | {"cls_token_id": 1, "sep_token_id": 2}),
    "vit": ("AutoModelForImageClassification", _TOWER),
    "wav2vec2": (
        "AutoModel",
        _BODY
        | _CONVOLUTIONS
        | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0},
    ),
    **{name: (name, each) for name, each in DIFFUSION.items()},
}
EMBEDDERS = ("bert",)

_PROCESSORS = {
    "llava": {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": 28},
        "crop_size": _SQUARE["size"],
    },
    "qwen2_5_vl": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "min_pixels": 3136,
        "max_pixels": 12544,
    },
    "qwen3_vl_moe": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "min_pixels": 3136,
        "max_pixels": 12544,
    },
    "gemma3": {"image_processor_type": "Gemma3ImageProcessor", **_SQUARE},
    "idefics3": {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": 56},
        "max_image_size": {"longest_edge": 28},
    },
    "mistral3": {
        "image_processor_type": "PixtralImageProcessor",
        "size": {"longest_edge": 56},
        "patch_size": 14,
    },
    "vit": {"image_processor_type": "ViTImageProcessor", **_SQUARE},
    "whisper": {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": 16,
        "chunk_length": 1,
        "hop_length": 160,
    },
    "wav2vec2": {
        "feature_extractor_type": "Wav2Vec2FeatureExtractor",
        "do_normalize": True,
        "sampling_rate": 16000,
    },
}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2], "do_normalize": True}


def stock_class(family):
    return getattr(diffusers if family in DIFFUSION else transformers, FAMILIES[family][0])


def write_family(folder, family, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    settings = deepcopy(FAMILIES[family][1]) | changes
    if family in DIFFUSION:
        model = stock_class(family)(**settings)
    else:
        model = stock_class(family).from_config(
            transformers.AutoConfig.for_model(family, **settings)
        )
    _give_every_weight_an_effect(model)
    if family in CAUSAL or family in VISION_LANGUAGE:
        model.generation_config.eos_token_id = [2, SPECIAL.index("<|end|>")]
        model.generation_config.repetition_penalty = 1.2
    model.to(dtype).save_pretrained(folder)
    if family not in (*DIFFUSION, "vit", "wav2vec2"):
        _write_tokenizer(folder, chats=family in CAUSAL or family in VISION_LANGUAGE)
    if processor := _PROCESSORS.get(family):
        colours = _COLOURS if "image_processor_type" in processor else {}
        (folder / "preprocessor_config.json").write_text(json.dumps(processor | colours))
    if family in EMBEDDERS:
        _write_embedder(folder)
    return folder


@torch.no_grad()
def _give_every_weight_an_effect(model):
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(0, 0.6 / parameter[0].numel() ** 0.5 if parameter.ndim != 3 else 0.12)
        else:
            parameter.add_(0.1 * torch.randn_like(parameter))


@cache
def _trained_tokenizer():
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.normalizer = tokenizers.normalizers.NFC()
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - 10,
        special_tokens=SPECIAL,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    inner.train_from_iterator([calibration_text()], trainer)
    inner.add_tokens(["<think>"])
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    return inner.to_str()


def _write_tokenizer(folder, chats):
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(_trained_tokenizer()),
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<pad>",
        model_max_length=500,
        chat_template=CHAT if chats else None,
    ).save_pretrained(folder)


def _write_embedder(folder):
    from safetensors.torch import save_file

    kinds = {
        "Transformer": "",
        "Pooling": "1_Pooling",
        "Dense": "2_Dense",
        "Normalize": "3_Normalize",
    }
    files = {
        "modules.json": [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (kind, path) in enumerate(kinds.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": 128, "do_lower_case": False},
        "1_Pooling/config.json": {
            "word_embedding_dimension": 32,
            "pooling_mode_cls_token": False,
            "pooling_mode_mean_tokens": True,
        },
        "2_Dense/config.json": {
            "in_features": 32,
            "out_features": 24,
            "bias": True,
            "activation_function": "torch.nn.modules.activation.Tanh",
        },
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    dense = {"linear.weight": torch.randn(24, 32) / 6, "linear.bias": torch.randn(24) / 10}
    save_file(dense, folder / "2_Dense/model.safetensors")
