"""BERT and RoBERTa, as embedders or rerankers. llama.cpp stores a RoBERTa as the equal BERT."""

from dataclasses import replace

from weighbridge.checkpoint import Config
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.families import decoder
from weighbridge.formats.layouts.llama_cpp.families.decoder import LanguageFamily
from weighbridge.formats.layouts.llama_cpp.rules import Rule


def _config(facts: Facts) -> Config:
    sizes, metadata = facts.sizes, facts.metadata
    if metadata.flag("attention.causal", False):
        facts.unsettled.append("it is a BERT that looks only back")
    return {
        "hidden_size": sizes["hidden"],
        "intermediate_size": sizes["ffn"],
        "num_hidden_layers": sizes["layers"],
        "num_attention_heads": metadata.count("attention.head_count"),
        "max_position_embeddings": sizes["positions"],
        "type_vocab_size": sizes["types"],
        "layer_norm_eps": metadata.number("attention.layer_norm_epsilon"),
        "position_embedding_type": "absolute",
        **facts.usual(hidden_act="gelu"),
    }


def _embeddings(prefix: str) -> list[Rule]:
    return [
        Rule("token_embd", f"{prefix}embeddings.word_embeddings", "vocab hidden"),
        Rule("position_embd", f"{prefix}embeddings.position_embeddings", "positions hidden"),
        Rule("token_types", f"{prefix}embeddings.token_type_embeddings", "types hidden"),
        Rule("token_embd_norm", f"{prefix}embeddings.LayerNorm", "hidden", bias=True),
    ]


_LAYER = {
    "attn_q": ("attention.self.query", "hidden hidden"),
    "attn_k": ("attention.self.key", "hidden hidden"),
    "attn_v": ("attention.self.value", "hidden hidden"),
    "attn_output": ("attention.output.dense", "hidden hidden"),
    "attn_output_norm": ("attention.output.LayerNorm", "hidden"),
    "ffn_up": ("intermediate.dense", "ffn hidden"),
    "ffn_down": ("output.dense", "hidden ffn"),
    "layer_output_norm": ("output.LayerNorm", "hidden"),
}

BERT = LanguageFamily(
    "bert",
    "BertModel",
    _config,
    layer=[Rule(stored, name, shape, bias=True) for stored, (name, shape) in _LAYER.items()],
    outside=_embeddings(""),
    layers_name="encoder.layer",
    sizes=lambda metadata: {},
)
BERT_CLASSIFIER = replace(
    BERT,
    class_name="BertForSequenceClassification",
    config=lambda facts: _config(facts) | decoder.labels_config(facts),
    outside=[
        *_embeddings("bert."),
        Rule("cls", "bert.pooler.dense", "hidden hidden", bias=True),
        Rule("cls.output", "classifier", "labels hidden", bias=True),
    ],
    layers_name="bert.encoder.layer",
)
