"""Gemma 1, 2 and 3 are stored with one added to every norm."""

from weighbridge.checkpoint import Config
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families import decoder
from weighbridge.formats.layouts.llama_cpp.families.decoder import LanguageFamily, attention, mlp
from weighbridge.formats.layouts.llama_cpp.rope import rope_config
from weighbridge.formats.layouts.llama_cpp.rules import Rule
from weighbridge.formats.layouts.llama_cpp.transforms import subtract_one

_ENDS = decoder.ends(subtract_one)
_ACTIVATION = "gelu_pytorch_tanh"


def _layer(**norms: str) -> list[Rule]:
    return [*(Rule(*names, "hidden", subtract_one) for names in norms.items()), *attention()]


_TWO_NORMS = _layer(attn_norm="input_layernorm", ffn_norm="post_attention_layernorm")
_FOUR_NORMS = _layer(
    attn_norm="input_layernorm",
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
_SIX_NORMS = [*_FOUR_NORMS, *decoder.head_norms(subtract_one)]


def _shared(facts: Facts, theta: float = 10000.0) -> Config:
    head = facts.sizes["head"]
    return {**decoder.base_config(facts), "head_dim": head, **rope_config(facts, head, theta)}


def _gemma(facts: Facts) -> Config:
    return _shared(facts) | facts.usual(hidden_act=_ACTIVATION)


def _windowed(facts: Facts, window: int, period: int, layers_of_27b: int) -> Config:
    sizes, layers = facts.sizes, facts.sizes["layers"]
    scalar = sizes["hidden"] // sizes["heads"] if layers == layers_of_27b else sizes["head"]
    if not window:
        period = 1
    elif stored := facts.metadata.count("attention.sliding_window_pattern", 0):
        period = stored
    else:
        facts.infer("sliding_window_pattern", period)
    return {
        **facts.usual(hidden_activation=_ACTIVATION, query_pre_attn_scalar=scalar),
        **({"sliding_window": window} if window else {}),
        "layer_types": [
            "sliding_attention" if (n + 1) % period else "full_attention" for n in range(layers)
        ],
        "attn_logit_softcapping": facts.metadata.number("attn_logit_softcapping", 0) or None,
        "final_logit_softcapping": facts.metadata.number("final_logit_softcapping", 0) or None,
    }


def _gemma2(facts: Facts) -> Config:
    window = facts.metadata.count("attention.sliding_window", 0)
    return _shared(facts) | _windowed(facts, window or facts.infer("sliding_window", 4096), 2, 46)


def _gemma3(facts: Facts) -> Config:
    window = facts.metadata.count("attention.sliding_window", 0, least=0)
    local_theta = facts.metadata.number("rope.freq_base_swa", None)
    return {
        **_shared(facts, 1000000.0),
        **_windowed(facts, window, 6, 62),
        "rope_local_base_freq": local_theta or facts.infer("rope_local_base_freq", 10000.0),
    }


GEMMA = LanguageFamily("gemma", "GemmaForCausalLM", _gemma, _TWO_NORMS, mlp(), outside=_ENDS)
GEMMA2 = LanguageFamily("gemma2", "Gemma2ForCausalLM", _gemma2, _FOUR_NORMS, mlp(), outside=_ENDS)
GEMMA3 = LanguageFamily(
    "gemma3_text", "Gemma3ForCausalLM", _gemma3, _SIX_NORMS, mlp(), outside=_ENDS
)
