"""Qwen 3.5 and later, in which most layers have linear attention."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from weighbridge.checkpoint import Config, Tensor
from weighbridge.formats.containers.gguf.metadata import Metadata
from weighbridge.formats.layouts.llama_cpp import rope
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families import decoder, qwen
from weighbridge.formats.layouts.llama_cpp.families.decoder import LanguageFamily
from weighbridge.formats.layouts.llama_cpp.rules import Renamer, Rule
from weighbridge.formats.layouts.llama_cpp.transforms import (
    PickedColumns,
    log_of_negative,
    reorder_rows,
    split_rows,
    subtract_one,
)
from weighbridge.formats.schemes.ggml import reshape

_LINEAR, _FULL = "ssm_a", "attn_q.weight"
_VALUES = "v_heads*v_head"
_MIXED = f"2*k_heads*k_head+{_VALUES}"


def _sizes(metadata: Metadata) -> dict[str, int]:
    keys, values = metadata.count("ssm.group_count"), metadata.count("ssm.time_step_rank")
    if values % keys:
        raise metadata.invalid("ssm.time_step_rank", "is no multiple of ssm.group_count")
    return decoder.attention_sizes(metadata) | {
        "k_heads": keys,
        "k_head": metadata.count("ssm.state_size"),
        "v_heads": values,
        "v_head": metadata.count("ssm.inner_size", least=values) // values,
        "kernel": metadata.count("ssm.conv_kernel"),
    }


def _split_merged(renamer: Renamer, metadata: Metadata, layer: int) -> None:
    """Newer converters join the layers that read the same input."""
    stored, prefix, heads = renamer.unclaimed, f"blk.{layer}.", renamer.sizes["v_heads"]
    for merged, first, second, rows in (
        ("attn_qkv_gate", "attn_qkv", "attn_gate", heads * renamer.sizes["v_head"]),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha", heads),
    ):
        if both := stored.pop(f"{prefix}{merged}.weight", None):
            if len(both.shape) != 2 or both.rows <= rows:
                raise renamer.wrong_shape(both, f"a matrix of over {rows} rows")
            counts = {f"{prefix}{first}.weight": both.rows - rows, f"{prefix}{second}.weight": rows}
            stored |= split_rows(both, counts)


def _stored_heads(sizes: Mapping[str, int]) -> list[int]:
    """llama.cpp has the first value head of every key head, then the second of each, and so on."""
    return [int(n) for n in np.arange(sizes["v_heads"]).reshape(-1, sizes["k_heads"]).T.flat]


def _by_key_head(tensor: Tensor, sizes: Mapping[str, int]) -> Tensor:
    """Regroups the value heads, which have a tensor's last rows, or one row each."""
    size = 1 if tensor.shape[0] == sizes["v_heads"] else sizes["v_head"]
    first = tensor.shape[0] - size * sizes["v_heads"]
    runs = [(first + head * size, size) for head in _stored_heads(sizes)]
    flat = reshape(tensor, tensor.shape[::2]) if len(tensor.shape) == 3 else tensor
    return reshape(reorder_rows(flat, [(0, first), *runs] if first else runs), tensor.shape)


def _columns_by_key_head(tensor: Tensor, sizes: Mapping[str, int]) -> Tensor:
    if sizes["v_heads"] == sizes["k_heads"]:
        return tensor
    columns = np.arange(tensor.cols).reshape(sizes["v_heads"], -1)
    return PickedColumns(tensor, columns[_stored_heads(sizes)].reshape(-1))


def _decay(tensor: Tensor, sizes: Mapping[str, int]) -> Tensor:
    return log_of_negative(_by_key_head(tensor, sizes), sizes)


def _config(facts: Facts) -> Config:
    sizes, metadata = facts.sizes, facts.metadata
    metadata.ignore("attention.recurrent_layers")
    sizes = {"ffn": sizes.get("expert_ffn", 0), **sizes}
    config = decoder.base_config(replace(facts, sizes=sizes)) | decoder.partial_rope_config(facts)
    config |= {
        **facts.usual(hidden_act="silu"),
        "layer_types": [
            "linear_attention" if layer in facts.layers_with[_LINEAR] else "full_attention"
            for layer in range(sizes["layers"])
        ],
        "full_attention_interval": metadata.count("full_attention_interval", 4),
        "linear_conv_kernel_dim": sizes["kernel"],
        "linear_key_head_dim": sizes["k_head"],
        "linear_value_head_dim": sizes["v_head"],
        "linear_num_key_heads": sizes["k_heads"],
        "linear_num_value_heads": sizes["v_heads"],
    }
    return rope.as_rope_parameters(
        config,
        partial_rotary_factor=config["partial_rotary_factor"],
        mrope_section=rope.sections_of(facts),
        mrope_interleaved=True,
    )


def _sparse_config(facts: Facts) -> Config:
    config = _config(facts) | decoder.routing_config(facts, "num_experts")
    del config["intermediate_size"]
    return config | {
        "moe_intermediate_size": facts.sizes["expert_ffn"],
        "shared_expert_intermediate_size": facts.sizes["shared_ffn"],
    }


QWEN3_5 = LanguageFamily(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    _config,
    layer=[
        Rule("attn_norm", "input_layernorm", "hidden", subtract_one),
        Rule("post_attention_norm", "post_attention_layernorm", "hidden", subtract_one),
    ],
    dense=decoder.mlp(),
    parts={
        _LINEAR: [
            Rule("attn_qkv", "linear_attn.in_proj_qkv", f"{_MIXED} hidden", _by_key_head),
            Rule("attn_gate", "linear_attn.in_proj_z", f"{_VALUES} hidden", _by_key_head),
            Rule("ssm_alpha", "linear_attn.in_proj_a", "v_heads hidden", _by_key_head),
            Rule("ssm_beta", "linear_attn.in_proj_b", "v_heads hidden", _by_key_head),
            Rule("ssm_conv1d", "linear_attn.conv1d", f"{_MIXED} 1 kernel", _by_key_head),
            Rule("ssm_a", "linear_attn.A_log", "v_heads", _decay, bare=True),
            Rule("ssm_dt.bias", "linear_attn.dt_bias", "v_heads", _by_key_head, bare=True),
            Rule("ssm_norm", "linear_attn.norm", "v_head"),
            Rule("ssm_out", "linear_attn.out_proj", f"hidden {_VALUES}", _columns_by_key_head),
        ],
        _FULL: [
            # Each head's queries are followed by as many gates.
            Rule("attn_q", "self_attn.q_proj", "2*heads*head hidden", bias="attention_bias"),
            *decoder.attention()[1:],
            *decoder.head_norms(subtract_one),
        ],
    },
    prepare=_split_merged,
    outside=decoder.ends(subtract_one),
    sizes=_sizes,
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    class_name="Qwen3_5MoeForCausalLM",
    config=_sparse_config,
    dense=(),
    sparse=qwen.QWEN2_MOE.sparse,
)
