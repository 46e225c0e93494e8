"""Mamba has a state-space mixer in each layer, and no attention."""

from weighbridge.checkpoint import Config
from weighbridge.formats.containers.gguf.metadata import Metadata
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families.decoder import HEAD, LanguageFamily
from weighbridge.formats.layouts.llama_cpp.rules import Rule
from weighbridge.formats.layouts.llama_cpp.transforms import log_of_negative


def _sizes(metadata: Metadata) -> dict[str, int]:
    metadata.ignore("context_length", "attention.head_count")
    return {
        "inner": metadata.count("ssm.inner_size"),
        "state": metadata.count("ssm.state_size"),
        "kernel": metadata.count("ssm.conv_kernel"),
        "rank": metadata.count("ssm.time_step_rank"),
    }


def _config(facts: Facts) -> Config:
    sizes = facts.sizes
    if facts.metadata.flag("ssm.dt_b_c_rms", False):
        facts.unsettled.append("it is a Falcon Mamba, whose extra norms it does not describe")
    return {
        "hidden_size": sizes["hidden"],
        "intermediate_size": sizes["inner"],
        "expand": sizes["inner"] // sizes["hidden"],
        "num_hidden_layers": sizes["layers"],
        "state_size": sizes["state"],
        "conv_kernel": sizes["kernel"],
        "time_step_rank": sizes["rank"],
        "layer_norm_epsilon": facts.metadata.number("attention.layer_norm_rms_epsilon"),
        "use_bias": facts.flags["use_bias"],
        "use_conv_bias": facts.flags["use_conv_bias"],
        **facts.usual(hidden_act="silu", residual_in_fp32=True),
    }


MAMBA = LanguageFamily(
    "mamba",
    "MambaForCausalLM",
    _config,
    outside=[
        Rule("token_embd", "backbone.embeddings", "vocab hidden"),
        Rule("output_norm", "backbone.norm_f", "hidden"),
        HEAD,
    ],
    layers_name="backbone.layers",
    layer=[
        Rule("attn_norm", "norm", "hidden"),
        Rule("ssm_in", "mixer.in_proj", "2*inner hidden", bias="use_bias"),
        Rule("ssm_conv1d", "mixer.conv1d", "inner 1 kernel", bias="use_conv_bias"),
        Rule("ssm_x", "mixer.x_proj", "rank+2*state inner"),
        Rule("ssm_dt", "mixer.dt_proj", "inner rank", bias=True),
        Rule("ssm_a", "mixer.A_log", "inner state", log_of_negative, bare=True),
        Rule("ssm_d", "mixer.D", "inner", bare=True),
        Rule("ssm_out", "mixer.out_proj", "hidden inner", bias="use_bias"),
    ],
    sizes=_sizes,
)
