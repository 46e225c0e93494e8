"""Nemotron-H and Nemotron 3. Each layer is one of Mamba 2, attention, a dense MLP and experts."""

from collections.abc import Mapping
from dataclasses import replace

from weighbridge.checkpoint import Config, Tensor
from weighbridge.formats.containers.gguf.metadata import Metadata
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families import decoder
from weighbridge.formats.layouts.llama_cpp.families.decoder import LanguageFamily
from weighbridge.formats.layouts.llama_cpp.rules import Rule
from weighbridge.formats.layouts.llama_cpp.transforms import flatten, log_of_negative

_MAMBA, _ATTENTION, _DENSE, _SPARSE = (
    "ssm_a",
    "attn_q.weight",
    "ffn_up.weight",
    "ffn_gate_inp.weight",
)
_LETTERS = {_MAMBA: "M", _ATTENTION: "*", _DENSE: "-", _SPARSE: "E"}
_INNER = "ssm_heads*ssm_head"
_CONVOLVED = f"{_INNER}+2*groups*state"


def _sizes(metadata: Metadata) -> dict[str, int]:
    # These are given for each layer, as zero where it has no attention. The tensors settle them.
    metadata.ignore("attention.head_count_kv", "attention.value_length", "moe_latent_size")
    heads = metadata.count("ssm.time_step_rank")
    return {
        "heads": metadata.count("attention.head_count"),
        "head": metadata.count("attention.key_length", 0),
        "ssm_heads": heads,
        "ssm_head": metadata.count("ssm.inner_size", least=heads) // heads,
        "groups": metadata.count("ssm.group_count"),
        "state": metadata.count("ssm.state_size"),
        "kernel": metadata.count("ssm.conv_kernel"),
    }


def _decay(tensor: Tensor, sizes: Mapping[str, int]) -> Tensor:
    return log_of_negative(flatten(tensor, sizes), sizes)


def _config(facts: Facts) -> Config:
    sizes, metadata = facts.sizes, facts.metadata
    # The family rotates nothing.
    metadata.ignore("rope.dimension_count", "rope.scaling.finetuned", "rope.freq_base")
    epsilon = metadata.number("attention.layer_norm_epsilon", None)
    letters = {n: letter for part, letter in _LETTERS.items() for n in facts.layers_with[part]}
    if len(letters) != sum(map(len, facts.layers_with.values())) or len(letters) != sizes["layers"]:
        raise metadata.invalid("block_count", "counts a layer that is of no kind, or of two")
    config = {
        "hidden_size": sizes["hidden"],
        "intermediate_size": sizes.get("ffn") or sizes.get("expert_ffn", sizes["hidden"]),
        "num_hidden_layers": sizes["layers"],
        "hybrid_override_pattern": "".join(letters[layer] for layer in sorted(letters)),
        "num_attention_heads": sizes["heads"],
        "num_key_value_heads": sizes.get("kv_heads", sizes["heads"]),
        "head_dim": sizes["head"],
        "max_position_embeddings": metadata.count("context_length"),
        "layer_norm_epsilon": metadata.number("attention.layer_norm_rms_epsilon", epsilon)
        or facts.infer("layer_norm_epsilon", 1e-5),
        "mamba_num_heads": sizes["ssm_heads"],
        "mamba_head_dim": sizes["ssm_head"],
        "n_groups": sizes["groups"],
        "ssm_state_size": sizes["state"],
        "conv_kernel": sizes["kernel"],
        "use_conv_bias": facts.flags.get("conv", True),
        "num_nextn_predict_layers": 0,
        **facts.usual(mlp_hidden_act="relu2", mamba_hidden_act="silu", time_step_min=0.001),
    }
    if sparse := facts.layers_with[_SPARSE]:
        config |= decoder.grouped_routing(replace(facts, sparse_layers=sparse))
        config["moe_shared_expert_intermediate_size"] = sizes["shared_ffn"]
        config["moe_latent_size"] = sizes["latent"] if facts.flags["has_latent"] else None
    return config


def _mlp(stored: str, module: str, width: str, outer: str = "hidden", lead: str = "") -> list[Rule]:
    return [
        Rule(f"ffn_up{stored}", f"{module}.up_proj", f"{lead}{width} {outer}"),
        Rule(f"ffn_down{stored}", f"{module}.down_proj", f"{lead}{outer} {width}"),
    ]


NEMOTRON_H = LanguageFamily(
    "nemotron_h",
    "NemotronHForCausalLM",
    _config,
    layer=[Rule("attn_norm", "norm", "hidden")],
    parts={
        _MAMBA: [
            Rule("ssm_in", "mixer.in_proj", f"{_INNER}+{_CONVOLVED}+ssm_heads hidden"),
            Rule("ssm_conv1d", "mixer.conv1d", f"{_CONVOLVED} 1 kernel", bias="conv"),
            Rule("ssm_dt.bias", "mixer.dt_bias", "ssm_heads", bare=True),
            Rule("ssm_a", "mixer.A_log", "ssm_heads 1", _decay, bare=True),
            Rule("ssm_d", "mixer.D", "ssm_heads 1", flatten, bare=True),
            Rule("ssm_norm", "mixer.norm", "groups group_width", flatten),
            Rule("ssm_out", "mixer.out_proj", f"hidden {_INNER}"),
        ],
        _ATTENTION: [
            replace(rule, name=str(rule.name).replace("self_attn", "mixer"))
            for rule in decoder.attention(bias=False, output_bias=False)
        ],
        _DENSE: _mlp("", "mixer", "ffn"),
        _SPARSE: [
            Rule("ffn_gate_inp", "mixer.gate", "experts hidden"),
            decoder.router_bias("mixer.gate.e_score_correction_bias"),
            Rule("ffn_latent_down", "mixer.fc1_latent_proj", "latent hidden", when="has_latent"),
            Rule("ffn_latent_up", "mixer.fc2_latent_proj", "hidden latent", when="has_latent"),
            *_mlp("_exps", "mixer.experts.{expert}", "expert_ffn", "latent", "experts "),
            *_mlp("_shexp", "mixer.shared_experts", "shared_ffn"),
        ],
    },
    outside=[
        Rule("token_embd", "backbone.embeddings", "vocab hidden"),
        Rule("output_norm", "backbone.norm_f", "hidden"),
        decoder.HEAD,
    ],
    layers_name="backbone.layers",
    sizes=_sizes,
)
