"""Holds what a family's config is made from, and notes each value that the file does not give."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from weighbridge.checkpoint import Config, Tensor
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.formats.containers.gguf.metadata import Metadata

T = TypeVar("T")

_USUAL = "the file does not store it, and the family's published models have this value"

# Another value of one of these would not fit the tensors.
_STRUCTURAL = """
    _class_name vocab_size hidden_size intermediate_size moe_intermediate_size num_hidden_layers
    num_attention_heads num_key_value_heads n_embd n_layer n_head n_positions state_size
    num_experts num_local_experts n_routed_experts kv_lora_rank num_layers num_single_layers
    attention_head_dim in_channels joint_attention_dim guidance_embeds dim n_layers n_heads
    n_refiner_layers cap_feat_dim attention_bias mlp_bias head_dim q_lora_rank qk_nope_head_dim
    qk_rope_head_dim v_head_dim n_shared_experts
"""


def inferred(key: str, value: Any, why: str) -> Finding:
    message = f"{key} is taken to be {json.dumps(value)}: {why}."
    return finding("info", FindingCode.INFERRED_VALUE, message)


@dataclass
class Facts:
    metadata: Metadata
    sizes: Mapping[str, int]
    flags: Mapping[str, bool]
    tables: dict[str, Tensor] = field(default_factory=dict)
    """These tensors belong in the config. Whoever uses one removes it."""

    sparse_layers: list[int] = field(default_factory=list)
    layers_with: dict[str, list[int]] = field(default_factory=dict)
    """These layers have each of the family's `parts`."""

    findings: list[Finding] = field(default_factory=list)
    unsettled: list[str] = field(default_factory=list)
    """Each of these clauses says why no config can be written."""

    def infer(self, key: str, value: T, why: str = _USUAL) -> T:
        self.findings.append(inferred(key, value, why))
        return value

    def usual(self, **values: Any) -> Config:
        return {key: self.infer(key, value) for key, value in values.items()}


def require_same_model(uri: str, derived: Config, given: Config) -> None:
    """`config_from` may change what the file leaves open, but not what its tensors settle."""
    conflicts = [
        f"has {key} {given[key]}, and the tensors need {derived[key]}"
        for key in _STRUCTURAL.split()
        if None not in (given.get(key), derived.get(key)) and given[key] != derived[key]
    ]
    if derived.get("tie_word_embeddings") and given.get("tie_word_embeddings") is False:
        conflicts.append("has a separate output head, which the file lacks")
    if conflicts:
        raise RequestError(
            ErrorCode.INVALID_REQUEST,
            f"config_from: its config.json does not fit {uri}: it {conflicts[0]}; name the model "
            "that the file was made from, or leave the field out",
        )
