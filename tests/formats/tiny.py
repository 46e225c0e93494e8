"""Tiny models of transformers' real classes, and what tests ask of a stored checkpoint."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

import weighbridge
from tests.models import write_tokenizer
from weighbridge.quality.loading import check_loading
from weighbridge.runner.classes import class_of
from weighbridge.runner.models import load_model

TOKENS = torch.arange(3, 51).unsqueeze(0)
WEIGHTS_ONLY = {"level": "weights"}

# Every size is a multiple of 128, but DeepSeek's 128 + 32 rows of `kv_a_proj_with_mqa`.
_TEXT = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_VISION = {"hidden_size": 32, "intermediate_size": 72, "num_hidden_layers": 1, "image_size": 28}
_SETTINGS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 128},
    "llama4_text": {"num_local_experts": 2, "intermediate_size": 128, "intermediate_size_mlp": 128},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "moe_intermediate_size": 128,
        "first_k_dense_replace": 1,
        "q_lora_rank": 128,
        "kv_lora_rank": 128,
        "qk_rope_head_dim": 32,
        "head_dim": 32,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
    },
}


def tiny_model(family, **settings):
    torch.manual_seed(0)
    if family == "llava":
        vision = _VISION | {"model_type": "clip_vision_model", "patch_size": 14}
        config = transformers.LlavaConfig(
            text_config=_TEXT | {"model_type": "llama"},
            vision_config=vision | {"num_attention_heads": 2},
            image_token_index=255,
        )
        return transformers.LlavaForConditionalGeneration(config).bfloat16()
    config = transformers.AutoConfig.for_model(
        family, **_TEXT | _SETTINGS.get(family, {}) | settings
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def write_model(folder, family, original_format=True, **settings):
    tiny_model(family, **settings).save_pretrained(folder, save_original_format=original_format)
    write_tokenizer(folder)
    return folder


def rewrite(folder, tensors, config):
    folder.mkdir()
    save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def convert(source, target, output, **fields):
    weighbridge.convert(source, target, output, **{"validation": WEIGHTS_ONLY} | fields)
    return output


def stored_tensors(folder):
    files = [path for path in folder.glob("*.safetensors") if path.stem != "scales"]
    return {name: tensor for path in files for name, tensor in load_file(path).items()}


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def codes_of(findings, severity="warn"):
    return {finding.code for finding in findings if finding.severity == severity}


def stock_model(folder, auto_class=transformers.AutoModelForCausalLM, **options):
    options = {"dtype": torch.float32, "output_loading_info": True} | options
    model, loading = auto_class.from_pretrained(folder, **options)
    assert not any(loading.values())
    return model


def our_model(folder):
    checkpoint = weighbridge.open_checkpoint(folder)
    assert not codes_of(check_loading(checkpoint, class_of(checkpoint)).findings, "fail")
    return load_model(checkpoint, torch.device("cpu")).module


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits.float()


@torch.no_grad()
def distance(first, second):
    """Relative, and at the median token: a near tie in a router may move a few by far more."""
    return float(((first - second).norm(dim=-1) / second.norm(dim=-1)).median())


def assert_same_bytes(found, expected):
    assert (found.shape, found.element_size()) == (expected.shape, expected.element_size())
    assert torch.equal(found.reshape(-1).view(torch.uint8), expected.reshape(-1).view(torch.uint8))
