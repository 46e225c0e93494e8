"""Defines a family of language models, and the rules and settings that most of them share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from weighbridge.checkpoint import Config
from weighbridge.families.experts import EXPERT_NAMES, ExpertNames
from weighbridge.formats.containers.gguf.metadata import Metadata
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.rope import rope_config
from weighbridge.formats.layouts.llama_cpp.rules import Renamer, Rule
from weighbridge.formats.layouts.llama_cpp.transforms import Transform

ROUTER_BIAS = "exp_probs_b.bias"
SOFTMAX, SIGMOID = 1, 2
HEAD = Rule("output", "lm_head", "vocab hidden", when="untied")


def ends(norm_undo: Transform | None = None) -> list[Rule]:
    return [
        Rule("token_embd", "model.embed_tokens", "vocab hidden"),
        Rule("output_norm", "model.norm", "hidden", norm_undo),
        HEAD,
    ]


NORMS = [
    Rule("attn_norm", "input_layernorm", "hidden"),
    Rule("ffn_norm", "post_attention_layernorm", "hidden"),
]


def attention(
    undo: Transform | None = None,
    bias: bool | str = "attention_bias",
    output_bias: bool | str = "attention_bias",
) -> list[Rule]:
    return [
        Rule("attn_q", "self_attn.q_proj", "heads*head hidden", undo, bias),
        Rule("attn_k", "self_attn.k_proj", "kv_heads*head hidden", undo, bias),
        Rule("attn_v", "self_attn.v_proj", "kv_heads*head hidden", bias=bias),
        Rule("attn_output", "self_attn.o_proj", "hidden heads*head", bias=output_bias),
    ]


def head_norms(undo: Transform | None = None) -> list[Rule]:
    return [Rule(f"attn_{part}_norm", f"self_attn.{part}_norm", "head", undo) for part in "qk"]


def mlp(
    stored: str = "", module: str = "mlp", width: str = "ffn", bias: bool | str = False
) -> list[Rule]:
    return [
        Rule(f"ffn_gate{stored}", f"{module}.gate_proj", f"{width} hidden", bias=bias),
        Rule(f"ffn_up{stored}", f"{module}.up_proj", f"{width} hidden", bias=bias),
        Rule(f"ffn_down{stored}", f"{module}.down_proj", f"hidden {width}", bias=bias),
    ]


def experts(module: str = "mlp", names: ExpertNames = EXPERT_NAMES["usual"]) -> list[Rule]:
    expert = f"{module}.experts.{{expert}}"
    return [
        Rule("ffn_gate_inp", f"{module}.gate", "experts hidden"),
        Rule("ffn_gate_exps", f"{expert}.{names.gate}", "experts expert_ffn hidden"),
        Rule("ffn_up_exps", f"{expert}.{names.up}", "experts expert_ffn hidden"),
        Rule("ffn_down_exps", f"{expert}.{names.down}", "experts hidden expert_ffn"),
    ]


def attention_sizes(metadata: Metadata) -> dict[str, int]:
    """Returns zero for a size that the tensors must give."""
    heads = metadata.count("attention.head_count")
    metadata.ignore("attention.value_length")
    return {
        "heads": heads,
        "kv_heads": metadata.count("attention.head_count_kv", heads),
        "head": metadata.count("attention.key_length", 0),
    }


@dataclass(frozen=True)
class LanguageFamily:
    model_type: str
    class_name: str
    config: Callable[[Facts], Config]
    layer: Sequence[Rule]
    dense: Sequence[Rule] = ()
    sparse: Sequence[Rule] = ()
    """These rules take the place of `dense` in the layers that have a router."""

    parts: Mapping[str, Sequence[Rule]] = field(default_factory=dict)
    """Each of these groups of rules applies in the layers that have the tensor which names it."""

    prepare: Callable[[Renamer, Metadata, int], None] | None = None
    """Sets a layer's own sizes, or joins its tensors, before the rules are applied to it."""

    outside: Sequence[Rule] = tuple(ends())
    layers_name: str = "model.layers"
    sizes: Callable[[Metadata], dict[str, int]] = attention_sizes

    def claims(self, stored: str) -> bool:
        """Returns whether any rule for a layer has this stored name."""
        groups = (self.layer, self.dense, self.sparse, *self.parts.values())
        return any(rule.stored == stored for rules in groups for rule in rules)


def base_config(facts: Facts) -> Config:
    metadata, sizes = facts.metadata, facts.sizes
    return {
        "hidden_size": sizes["hidden"],
        "intermediate_size": sizes.get("ffn") or metadata.count("feed_forward_length"),
        "num_hidden_layers": sizes["layers"],
        "num_attention_heads": sizes["heads"],
        "num_key_value_heads": sizes["kv_heads"],
        "max_position_embeddings": metadata.count("context_length"),
        "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
        **{flag: value for flag, value in facts.flags.items() if flag.endswith("_bias")},
    }


def llama_config(facts: Facts) -> Config:
    head = facts.sizes["head"]
    return {
        **base_config(facts),
        "head_dim": head,
        **facts.usual(hidden_act="silu"),
        **rope_config(facts, head),
    }


def routing_config(facts: Facts, count_key: str) -> Config:
    if not facts.sparse_layers:
        raise facts.metadata.invalid("expert_count", "has no router to go with it")
    used = facts.metadata.count("expert_used_count")
    if used > facts.sizes["experts"]:
        raise facts.metadata.invalid("expert_used_count", "is more than there are experts")
    return {count_key: facts.sizes["experts"], "num_experts_per_tok": used}


def partial_rope_config(facts: Facts) -> Config:
    """Returns the rotary settings of a family that may rotate only a part of each head."""
    head = facts.sizes["head"]
    rotated = facts.metadata.count("rope.dimension_count", head)
    return {
        "head_dim": head,
        "partial_rotary_factor": rotated / head,
        **rope_config(facts, rotated),
    }


def sigmoid_routing(facts: Facts, count_key: str) -> Config:
    if facts.metadata.count("expert_gating_func", SIGMOID) != SIGMOID:
        facts.unsettled.append("its routers score experts otherwise than the family's do")
    return routing_config(facts, count_key)


def grouped_routing(facts: Facts) -> Config:
    """Returns how the routers of DeepSeek V3's kind choose and weigh experts."""
    metadata = facts.metadata
    metadata.ignore("leading_dense_block_count", "expert_shared_count")
    return {
        **sigmoid_routing(facts, "n_routed_experts"),
        "moe_intermediate_size": facts.sizes["expert_ffn"],
        "routed_scaling_factor": metadata.number("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": metadata.flag("expert_weights_norm", False),
        "n_group": metadata.count("expert_group_count", 0, least=0) or facts.infer("n_group", 1),
        "topk_group": metadata.count("expert_group_used_count", 0, least=0)
        or facts.infer("topk_group", 1),
    }


def leading_dense_layers(facts: Facts) -> int:
    first = facts.sparse_layers[0]
    if facts.sparse_layers != list(range(first, facts.sizes["layers"])):
        facts.unsettled.append("dense layers follow layers with experts")
    return first


def router_bias(name: str, stored: str = ROUTER_BIAS) -> Rule:
    return Rule(stored, name, "experts", bare=True)


def labels_config(facts: Facts) -> Config:
    count = facts.sizes["labels"]
    names = facts.metadata.texts("classifier.output_labels", [])
    names = names if len(names) == count else [f"LABEL_{number}" for number in range(count)]
    return {"id2label": {str(number): name for number, name in enumerate(names)}}
