"""Families and rope settings that have no fixture: a random model, to GGUF and back."""

import json
import re
import shutil

import pytest
import torch
import transformers

from tests.families.vocabularies import SIZE, write_vocabulary
from tests.formats.containers.gguf.files import fixture
from tests.formats.layouts.llama_cpp.converters import to_gguf
from tests.formats.layouts.llama_cpp.outputs import (
    assert_same_logits,
    assert_same_tensors,
    convert,
    messages,
    stored,
)

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 3e-5,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
DEEPSEEK = EXPERTS | {
    "num_key_value_heads": 4,
    "n_routed_experts": 8,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "routed_scaling_factor": 2.5,
    "n_group": 4,
    "topk_group": 2,
}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **settings}}


def stretched(kind, context=32, **settings):
    return rope(kind, factor=8.0, original_max_position_embeddings=context, **settings)


LONGROPE = rope(
    "longrope",
    partial_rotary_factor=0.75,
    long_factor=[1.0, 1.5, 2.25, 4.1, 7.0, 9.5],
    short_factor=[1.0, 1.05, 1.1, 1.3, 1.7, 2.0],
)
CASES = {
    "llama biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    "llama3 rope": ("llama", stretched("llama3", 64, low_freq_factor=1.0, high_freq_factor=4.0)),
    "other ramp": ("llama", stretched("llama3", 128, low_freq_factor=1.0, high_freq_factor=16.0)),
    "odd ramp": ("llama", stretched("llama3", 200, low_freq_factor=0.7, high_freq_factor=13.0)),
    "linear rope": ("llama", rope("linear", factor=4.0) | {"tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 3}),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 12.0,
            "logits_scaling": 8.0,
            "residual_multiplier": 0.22,
            "attention_multiplier": 0.015625,
        },
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layers": [1, 0, 1, 0]}),
    "qwen2 yarn": ("qwen2", stretched("yarn", beta_fast=4.0)),
    "qwen2 moe": (
        "qwen2_moe",
        EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 48},
    ),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gemma": ("gemma", {"head_dim": 32}),
    "phi3": ("phi3", {"sliding_window": 8, "original_max_position_embeddings": 256}),
    "phi3 longrope": ("phi3", LONGROPE | {"original_max_position_embeddings": 32}),
    "deepseek v2": (
        "deepseek_v2",
        DEEPSEEK
        | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}
        | stretched("yarn", mscale=0.707, mscale_all_dim=0.707),
    ),
    "deepseek v3": (
        "deepseek_v3",
        DEEPSEEK | {"q_lora_rank": 24} | stretched("yarn", mscale=1.0, mscale_all_dim=1.0),
    ),
    "mamba": ("mamba", {"state_size": 8, "time_step_rank": 6}),
}


def write_original(case, folder):
    model_type, settings = CASES[case]
    settings = SIZES | ({} if model_type == "mamba" else DECODER) | settings
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=SIZE if re.search("deepseek|qwen", case) else 384,
        pad_token_id=None,
        **settings,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16)
    for tensor in model.state_dict().values():
        tensor.normal_(0, 0.15 if tensor.ndim > 1 else 0.7)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_a_model_comes_back_with_its_bits_and_its_logits(case, tmp_path):
    original = write_original(case, tmp_path / "original")
    # For these, the converter takes only a byte-level tokenizer, or only SentencePiece's.
    if re.search("deepseek|qwen", case):
        write_vocabulary(original, "qwen2")
    else:
        for file in fixture("llama/hf").glob("tokenizer*"):
            shutil.copyfile(file, original / file.name)
    report = convert(to_gguf(original, tmp_path / "model.gguf", "qwen2"), tmp_path / "out")
    assert_same_tensors(stored(tmp_path / "out"), stored(original))
    assert_same_logits(tmp_path / "out", original)
    assert not messages(report, "unused_metadata")
    if case in ("llama3 rope", "other ramp"):
        config = json.loads((tmp_path / "out/config.json").read_text())
        found = config["rope_scaling"] | {"rope_theta": config["rope_theta"]}
        assert found == CASES[case][1]["rope_parameters"]
        assert "rope_freqs" in messages(report, "inferred_value")
