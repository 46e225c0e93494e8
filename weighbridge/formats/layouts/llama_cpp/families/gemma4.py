"""Gemma 4, dense or with experts. Its heads differ between sliding and full attention."""

import numpy as np

from weighbridge.checkpoint import Config
from weighbridge.formats.containers.gguf.metadata import Metadata
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families import decoder
from weighbridge.formats.layouts.llama_cpp.families.decoder import LanguageFamily
from weighbridge.formats.layouts.llama_cpp.rules import Renamer, Rule
from weighbridge_kernels.dtypes import F32

_KEYS, _VALUES, _ROUTER = "attn_k.weight", "attn_v.weight", "ffn_gate_inp.weight"
_QUERY, _KEY, _VALUE, _OUTPUT = decoder.attention()
_QUERY_NORM, _KEY_NORM = decoder.head_norms()
_NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_NORMS_OF_EXPERTS = {
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}


def _slides(metadata: Metadata) -> list[bool]:
    return list(metadata.numbers("attention.sliding_window_pattern", metadata.count("block_count")))


def _sizes_of_layer(metadata: Metadata, layer: int) -> dict[str, int]:
    kind = "_swa" if _slides(metadata)[layer] else ""
    return {
        "head": metadata.count(f"attention.key_length{kind}"),
        "kv_heads": metadata.count_of_layer("attention.head_count_kv", layer),
        "ffn": metadata.count_of_layer("feed_forward_length", layer),
    }


def _prepare(renamer: Renamer, metadata: Metadata, layer: int) -> None:
    renamer.sizes |= _sizes_of_layer(metadata, layer)


def _rope(facts: Facts) -> Config:
    metadata, head = facts.metadata, facts.metadata.count("attention.key_length")
    metadata.ignore("rope.dimension_count", "rope.dimension_count_swa")
    # The pairs that are not rotated have a huge divisor.
    table = facts.tables.pop("rope_freqs.weight", None)
    if table is None or table.shape != (head // 2,):
        raise metadata.invalid("attention.key_length", "does not fit the tensor rope_freqs")
    return {
        "sliding_attention": {
            "rope_type": "default",
            "rope_theta": float(metadata.number("rope.freq_base_swa")),
        },
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": float(metadata.number("rope.freq_base")),
            "partial_rotary_factor": float(np.mean(table.read(dtype=F32) == 1)),
        },
    }


def _config(facts: Facts) -> Config:
    metadata, sizes, slides = facts.metadata, facts.sizes, _slides(facts.metadata)
    metadata.ignore("attention.value_length", "attention.value_length_swa")
    metadata.ignore("attention.key_length_swa", "embedding_length_per_layer_input")
    layers = [_sizes_of_layer(metadata, layer) for layer in range(sizes["layers"])]
    sliding, full = (layers[slides.index(kind) if kind in slides else 0] for kind in (True, False))
    has_inputs = facts.flags["per_layer"]
    config = decoder.base_config(facts) | {
        "intermediate_size": layers[0]["ffn"],
        "use_double_wide_mlp": layers[-1]["ffn"] != layers[0]["ffn"],
        "num_key_value_heads": sliding["kv_heads"],
        "num_global_key_value_heads": full["kv_heads"],
        "head_dim": sliding["head"],
        "global_head_dim": full["head"],
        "attention_k_eq_v": facts.layers_with[_KEYS] != facts.layers_with[_VALUES],
        "num_kv_shared_layers": metadata.count("attention.shared_kv_layers", 0, least=0),
        "layer_types": ["sliding_attention" if kind else "full_attention" for kind in slides],
        "sliding_window": metadata.count("attention.sliding_window"),
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 0) or None,
        "hidden_size_per_layer_input": sizes["layer_input"] if has_inputs else 0,
        "vocab_size_per_layer_input": sizes["layer_vocab" if has_inputs else "vocab"],
        "rope_parameters": _rope(facts),
        **facts.usual(hidden_activation="gelu_pytorch_tanh"),
    }
    if facts.layers_with[_ROUTER]:
        config |= {
            "enable_moe_block": True,
            "num_experts": sizes["experts"],
            "top_k_experts": metadata.count("expert_used_count"),
            "moe_intermediate_size": sizes["expert_ffn"],
        }
    return config


def _of_layer_inputs(stored: str, name: str, shape: str) -> Rule:
    return Rule(stored, name, shape, when="per_layer")


GEMMA4 = LanguageFamily(
    "gemma4_text",
    "Gemma4ForCausalLM",
    _config,
    layer=[
        *(Rule(*names, "hidden") for names in _NORMS.items()),
        _QUERY,
        _QUERY_NORM,
        _OUTPUT,
        Rule("layer_output_scale.weight", "layer_scalar", "1", bare=True),
        _of_layer_inputs("inp_gate", "per_layer_input_gate", "layer_input hidden"),
        _of_layer_inputs("proj", "per_layer_projection", "hidden layer_input"),
        _of_layer_inputs("post_norm", "post_per_layer_input_norm", "hidden"),
    ],
    dense=decoder.mlp(),
    parts={
        _KEYS: [_KEY, _KEY_NORM],
        _VALUES: [_VALUE],
        _ROUTER: [
            Rule("ffn_gate_inp", "router.proj", "experts hidden"),
            Rule("ffn_gate_inp.scale", "router.scale", "hidden", bare=True),
            Rule("ffn_down_exps.scale", "router.per_expert_scale", "experts", bare=True),
            *(Rule(*names, "hidden") for names in _NORMS_OF_EXPERTS.items()),
            *(
                Rule(r.stored, str(r.name).removeprefix("mlp."), r.shape)
                for r in decoder.experts()[1:]
            ),
        ],
    },
    prepare=_prepare,
    outside=[
        *decoder.ends(),
        _of_layer_inputs("per_layer_proj_norm", "model.per_layer_projection_norm", "layer_input"),
        _of_layer_inputs(
            "per_layer_token_embd", "model.embed_tokens_per_layer", "layer_vocab layers*layer_input"
        ),
        _of_layer_inputs(
            "per_layer_model_proj", "model.per_layer_model_projection", "layers*layer_input hidden"
        ),
    ],
    sizes=lambda metadata: {"heads": metadata.count("attention.head_count")},
)
