"""gpt-oss. llama.cpp parts its experts' alternating rows into a gate and an up."""

from weighbridge.checkpoint import Config
from weighbridge.formats.containers.gguf.metadata import Metadata
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families import decoder
from weighbridge.formats.layouts.llama_cpp.families.decoder import LanguageFamily
from weighbridge.formats.layouts.llama_cpp.rules import Renamer, Rule
from weighbridge.formats.layouts.llama_cpp.transforms import alternate

_BOTH = "ffn_gate_and_up_exps"


def _join_gates_and_ups(renamer: Renamer, metadata: Metadata, layer: int) -> None:
    for suffix, axes in (("weight", 3), ("bias", 2)):
        names = (f"blk.{layer}.ffn_{half}_exps.{suffix}" for half in ("gate", "up"))
        gate, up = map(renamer.unclaimed.take, names)
        if gate.shape != up.shape or len(gate.shape) != axes or 0 in gate.shape:
            raise renamer.wrong_shape(up, f"{axes} axes, and the shape of {gate.name}")
        shape = gate.shape[0], 2 * gate.shape[1], *gate.shape[2:]
        joined = alternate(gate, up, shape, gate.cols if axes == 3 else 1)
        renamer.unclaimed[f"blk.{layer}.{_BOTH}.{suffix}"] = joined


def _config(facts: Facts) -> Config:
    config = decoder.llama_config(facts)
    if config["rope_scaling"] and "rope.scaling.yarn_truncate" not in facts.metadata:
        config["rope_scaling"]["truncate"] = facts.infer("rope_scaling.truncate", False)
    kinds = ["sliding_attention", "full_attention"]
    return config | {
        **decoder.routing_config(facts, "num_local_experts"),
        "intermediate_size": facts.sizes["expert_ffn"],
        "sliding_window": facts.metadata.count("attention.sliding_window"),
        "layer_types": [kinds[layer % 2] for layer in range(facts.sizes["layers"])],
        **facts.usual(swiglu_limit=7.0),
    }


GPT_OSS = LanguageFamily(
    "gpt_oss",
    "GptOssForCausalLM",
    _config,
    layer=[
        Rule("attn_norm", "input_layernorm", "hidden"),
        Rule("post_attention_norm", "post_attention_layernorm", "hidden"),
        *decoder.attention(),
        Rule("attn_sinks.weight", "self_attn.sinks", "heads", bare=True),
    ],
    sparse=[
        Rule("ffn_gate_inp", "mlp.router", "experts hidden", bias=True),
        Rule(_BOTH, "mlp.experts.{expert}.gate_up_proj", "experts 2*expert_ffn hidden"),
        Rule("ffn_down_exps", "mlp.experts.{expert}.down_proj", "experts hidden expert_ffn"),
        Rule(f"{_BOTH}.bias", "mlp.experts.gate_up_proj_bias", "experts 2*expert_ffn", bare=True),
        Rule("ffn_down_exps.bias", "mlp.experts.down_proj_bias", "experts hidden", bare=True),
    ],
    prepare=_join_gates_and_ups,
)
