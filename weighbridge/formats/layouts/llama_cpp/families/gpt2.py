"""GPT-2's matrices are stored as linear layers' are, and go back to Conv1D's [in, out]."""

from weighbridge.checkpoint import Config
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families.decoder import HEAD, LanguageFamily
from weighbridge.formats.layouts.llama_cpp.rules import Rule
from weighbridge.formats.layouts.llama_cpp.transforms import transpose


def _config(facts: Facts) -> Config:
    metadata, sizes = facts.metadata, facts.sizes
    metadata.ignore("context_length")
    return {
        "n_embd": sizes["hidden"],
        "n_inner": sizes["ffn"],
        "n_layer": sizes["layers"],
        "n_head": metadata.count("attention.head_count"),
        "n_positions": sizes["positions"],
        "n_ctx": sizes["positions"],
        "layer_norm_epsilon": metadata.number("attention.layer_norm_epsilon"),
        **facts.usual(activation_function="gelu_new", scale_attn_by_inverse_layer_idx=False),
    }


GPT2 = LanguageFamily(
    "gpt2",
    "GPT2LMHeadModel",
    _config,
    outside=[
        Rule("token_embd", "transformer.wte", "vocab hidden"),
        Rule("position_embd", "transformer.wpe", "positions hidden"),
        Rule("output_norm", "transformer.ln_f", "hidden", bias=True),
        HEAD,
    ],
    layers_name="transformer.h",
    layer=[
        Rule("attn_norm", "ln_1", "hidden", bias=True),
        Rule("attn_qkv", "attn.c_attn", "3*hidden hidden", transpose, bias=True),
        Rule("attn_output", "attn.c_proj", "hidden hidden", transpose, bias=True),
        Rule("ffn_norm", "ln_2", "hidden", bias=True),
        Rule("ffn_up", "mlp.c_fc", "ffn hidden", transpose, bias=True),
        Rule("ffn_down", "mlp.c_proj", "hidden ffn", transpose, bias=True),
    ],
    sizes=lambda metadata: {},
)
