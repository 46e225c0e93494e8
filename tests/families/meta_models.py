"""transformers' and diffusers' real classes on the meta device, and their headers."""

from copy import deepcopy

import numpy as np
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from weighbridge.checkpoint import Checkpoint
from weighbridge.checkpoint.tensor import PlainTensor
from weighbridge.storage.files import MemoryFile
from weighbridge_kernels.dtypes import BF16

_HEADS = {"head_dim": 128, "num_key_value_heads": 8}
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
# What these families' default configs lack, or have wrong, for a model to be built.
_REPAIRS = {
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "hunyuan_v1_dense": _HEADS,
    "hunyuan_v1_moe": _HEADS,
    "ministral": _HEADS,
    "nemotron": _HEADS,
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "gemma4_assistant": {
        "text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    },
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"is_decoder": True},
}


def build(family, auto_class=transformers.AutoModelForCausalLM):
    config = transformers.AutoConfig.for_model(family, **deepcopy(_REPAIRS.get(family, {})))
    if family.startswith("musicgen"):  # its causal model is the decoder alone
        with torch.device("meta"):
            return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config.decoder)
    if family == "gemma3n":  # its own vision tower needs timm
        sizes = {"vocab_size": 128, "vocab_offset": 262144, "rms_norm_eps": 1e-6}
        vars(config)["vision_config"] = transformers.SiglipVisionConfig(**sizes)
    text = config.get_text_config()
    for name in _EXPERT_COUNTS:  # more experts, or more layers of one kind, would only cost time
        if type(count := getattr(text, name, None)) is int and count > 4:
            setattr(text, name, 4)
    if type(vars(text).get("num_hidden_layers")) is int and not getattr(
        text, "num_kv_shared_layers", 0
    ):
        kinds = getattr(text, "layer_types", None) or [None]
        last_new_kind = max(map(kinds.index, kinds))
        text.num_hidden_layers = min(text.num_hidden_layers, max(6, last_new_kind + 1))
    with torch.device("meta"):
        return auto_class.from_config(config)


def saved_state(model, original_format=True):
    """What `save_pretrained` would store."""
    tied = getattr(model, "all_tied_weights_keys", {})
    state = {
        name: value for name, value in model.state_dict(keep_vars=True).items() if name not in tied
    }
    return revert_weight_conversion(model, state) if original_format else state


def headers(state, config):
    nowhere = MemoryFile("model.safetensors", b"")
    tensors = {
        name: PlainTensor(
            name,
            tuple(value.shape),
            BF16 if value.is_floating_point() else np.dtype("i8"),
            nowhere,
            0,
        )
        for name, value in state.items()
    }
    return Checkpoint("meta", "safetensors", config, tensors, {})
