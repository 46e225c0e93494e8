"""From a transformers folder to a GGUF: by llama.cpp's own converter, or by a stand-in.

The stand-in takes its names from the `gguf` package, and gives contents that a test can change.
"""

import re

import gguf
import torch
import transformers
from safetensors.torch import load_file

from tests.formats.containers.gguf.files import Contents, Type
from tests.makers.packages import call, llama_cpp

_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "gemma3_text": "gemma3"}
_ARCHITECTURES |= {"deepseek_v2": "deepseek2", "deepseek_v3": "deepseek2"}
_KEYS = """
    num_hidden_layers block_count  hidden_size embedding_length
    max_position_embeddings context_length  intermediate_size feed_forward_length
    num_attention_heads attention.head_count  num_key_value_heads attention.head_count_kv
    rms_norm_eps attention.layer_norm_rms_epsilon  head_dim attention.key_length
    layer_norm_epsilon attention.layer_norm_rms_epsilon  num_experts_per_tok expert_used_count
    attention_multiplier attention.scale  embedding_multiplier embedding_scale
    residual_multiplier residual_scale  logits_scaling logit_scale
    no_rope_layers attention.rope_pattern  kv_lora_rank attention.kv_lora_rank
    qk_rope_head_dim rope.dimension_count  qk_head_dim attention.key_length_mla
    v_head_dim attention.value_length_mla  routed_scaling_factor expert_weights_scale
    n_group expert_group_count  topk_group expert_group_used_count
    state_size ssm.state_size  conv_kernel ssm.conv_kernel  time_step_rank ssm.time_step_rank
    rope_theta rope.freq_base  factor rope.scaling.factor  beta_fast rope.scaling.yarn_beta_fast
    original_max_position_embeddings rope.scaling.original_context_length
"""


def to_gguf(folder, path, splitting, *flags):
    call(llama_cpp(), "tests.makers.with_llama_cpp.convert", folder, path, splitting, *flags)
    return path


def stand_in(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type.replace("_", ""))
    rope = getattr(config, "rope_parameters", None) or {}
    settings = config.to_dict() | rope
    words = _KEYS.split()
    keys = {k: settings[s] for s, k in zip(words[::2], words[1::2], strict=True) if settings.get(s)}
    contents = Contents({"general.architecture": architecture})
    _put_rope(contents, keys, config, rope)
    if architecture == "deepseek2":
        keys["expert_weights_norm"] = config.norm_topk_prob
    if architecture == "mamba":
        keys["ssm.inner_size"] = config.intermediate_size
    if architecture == "phi3":
        keys["attention.sliding_window"] = config.sliding_window or 0
    contents.metadata |= {f"{architecture}.{key}": value for key, value in keys.items()}
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, tensor in _transformed(load_file(folder / "model.safetensors"), config, architecture):
        stored = names.get_name(name, try_suffixes=(".weight", ".bias"))
        is_matrix = tensor.ndim > 1 and not re.search("gate_inp|ssm_a|conv1d", stored)
        contents.put(stored, tensor.numpy(), Type.BF16 if is_matrix else Type.F32)
    return contents


def _put_rope(contents, keys, config, rope):
    kind = rope.get("rope_type")
    if kind in ("linear", "yarn"):
        keys["rope.scaling.type"] = kind
        if "mscale_all_dim" in rope:
            keys["rope.scaling.yarn_log_multiplier"] = 0.1 * rope["mscale_all_dim"]
    elif kind == "llama3":
        del keys["rope.scaling.factor"], keys["rope.scaling.original_context_length"]
        scaled, _ = transformers.ROPE_INIT_FUNCTIONS["llama3"](config)
        plain = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        contents.put("rope_freqs.weight", (plain / scaled).numpy())
    elif kind == "longrope":
        keys["rope.dimension_count"] = 2 * len(rope["long_factor"])
        for length in ("long", "short"):
            contents.put(f"rope_factors_{length}.weight", rope[f"{length}_factor"])


def _transformed(tensors, config, architecture):
    experts = {}
    for name, tensor in tensors.items():
        tensor = tensor.float()
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            experts.setdefault(found[1] + found[3], {})[int(found[2])] = tensor
        elif "kv_b_proj" in name:
            heads = tensor.unflatten(0, (config.num_attention_heads, -1))
            keys, values = heads.split([config.qk_nope_head_dim, config.v_head_dim], dim=1)
            yield name.replace("kv_b", "k_b"), keys.transpose(1, 2)
            yield name.replace("kv_b", "v_b"), values
        elif architecture in ("llama", "granite", "smollm3") and re.search("[qk]_proj", name):
            heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
            yield name, tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        elif architecture == "gemma" and name.endswith("norm.weight"):
            yield name, tensor + 1
        elif name.endswith("A_log"):
            yield name, -tensor.exp()
        else:
            yield name.replace("correction_bias", "correction.bias"), tensor.squeeze()
    for name, parts in experts.items():
        yield name, torch.stack([parts[index] for index in range(len(parts))])
