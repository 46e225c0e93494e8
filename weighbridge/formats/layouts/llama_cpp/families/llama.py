"""These families' converters derive from Llama's. Mistral is stored as a Llama."""

from weighbridge.checkpoint import Config
from weighbridge.families.experts import EXPERT_NAMES
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families import decoder
from weighbridge.formats.layouts.llama_cpp.families.decoder import NORMS, LanguageFamily
from weighbridge.formats.layouts.llama_cpp.rope import with_scaled_queries
from weighbridge.formats.layouts.llama_cpp.transforms import unpermute

_LAYER = [*NORMS, *decoder.attention(unpermute)]
_MLP = decoder.mlp(bias="mlp_bias")
_NO_WINDOW = "the converter does not store Mistral's, and only the first Mistral 7B has one"


def _llama(facts: Facts) -> Config:
    facts.infer("sliding_window", None, _NO_WINDOW)
    return decoder.llama_config(facts)


def _mixtral(facts: Facts) -> Config:
    return {
        **decoder.llama_config(facts),
        **decoder.routing_config(facts, "num_local_experts"),
        "intermediate_size": facts.sizes["expert_ffn"],
        **facts.usual(sliding_window=None),
    }


def _granite(facts: Facts) -> Config:
    number = facts.metadata.number
    if not facts.metadata.flag("rope.scaling.finetuned", True):
        facts.unsettled.append("it is a Granite without rotary embeddings")
    return decoder.llama_config(facts) | {
        "attention_multiplier": number("attention.scale", facts.sizes["head"] ** -0.5),
        "embedding_multiplier": number("embedding_scale", 1.0),
        "residual_multiplier": number("residual_scale", 1.0),
        "logits_scaling": number("logit_scale", 1.0),
    }


def _smollm3(facts: Facts) -> Config:
    layers = facts.sizes["layers"]
    rotates = facts.metadata.numbers("attention.rope_pattern", layers, None)
    if rotates is None:
        rotates = facts.infer("no_rope_layers", [int(n % 4 != 3) for n in range(layers)])
    return decoder.llama_config(facts) | {"no_rope_layers": [int(bool(flag)) for flag in rotates]}


def _ministral3(facts: Facts) -> Config:
    return with_scaled_queries(facts, _mistral(facts))


def _mistral(facts: Facts) -> Config:
    return decoder.llama_config(facts) | facts.usual(sliding_window=None)


MISTRAL = LanguageFamily("mistral", "MistralForCausalLM", _mistral, _LAYER, _MLP)
MINISTRAL3 = LanguageFamily("ministral3", "Ministral3ForCausalLM", _ministral3, _LAYER, _MLP)
LLAMA = LanguageFamily("llama", "LlamaForCausalLM", _llama, _LAYER, _MLP)
GRANITE = LanguageFamily("granite", "GraniteForCausalLM", _granite, _LAYER, _MLP)
SMOLLM3 = LanguageFamily("smollm3", "SmolLM3ForCausalLM", _smollm3, _LAYER, _MLP)
MIXTRAL = LanguageFamily(
    "mixtral",
    "MixtralForCausalLM",
    _mixtral,
    layer=[*NORMS, *decoder.attention(unpermute, bias=False, output_bias=False)],
    sparse=decoder.experts("block_sparse_moe", EXPERT_NAMES["mixtral"]),
)
