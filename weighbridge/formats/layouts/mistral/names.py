"""Gives Mistral's own tensors the names, and the order of rows, that transformers has."""

import re
from collections.abc import Mapping

import numpy as np

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.views import PickedRows, RowRange
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.formats.layouts.mistral.config import Params

MARK = "tok_embeddings.weight"

_ATTENTION = {f"w{part}": f"{part}_proj" for part in "qkvo"}
_MLP = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_LATENT = {
    "wq_a": "q_a_proj",
    "wq_b": "q_b_proj",
    "wkv_a_with_mqa": "kv_a_proj_with_mqa",
    "wkv_b": "kv_b_proj",
    "q_a_norm": "q_a_layernorm",
    "kv_a_norm": "kv_a_layernorm",
}
_IN_LAYER = {
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "gate": "mlp.gate",
    "feed_forward.gate": "block_sparse_moe.gate",
    **{f"attention.{old}": f"self_attn.{new}" for old, new in (_ATTENTION | _LATENT).items()},
    **{f"feed_forward.{old}": f"mlp.{new}" for old, new in _MLP.items()},
    **{f"shared_experts.{old}": f"mlp.shared_experts.{new}" for old, new in _MLP.items()},
    **{f"experts.#.{old}": f"mlp.experts.#.{new}" for old, new in _MLP.items()},
    **{f"feed_forward.experts.#.{old}": f"block_sparse_moe.experts.#.{old}" for old in _MLP},
}
_LANGUAGE = {
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
    **{f"layers.#.{old}": f"model.layers.#.{new}" for old, new in _IN_LAYER.items()},
}
_IN_TOWER = {
    **{name: name for name in ("attention_norm", "ffn_norm")},
    **{f"attention.{old}": f"attention.{new}" for old, new in _ATTENTION.items()},
    **{f"feed_forward.{old}": f"feed_forward.{new}" for old, new in _MLP.items()},
}
_VISION = {
    "vision_language_adapter.w_in": "multi_modal_projector.linear_1",
    "vision_language_adapter.w_out": "multi_modal_projector.linear_2",
    "patch_merger.merging_layer": "multi_modal_projector.patch_merger.merging_layer",
    "pre_mm_projector_norm": "multi_modal_projector.norm",
    **{f"vision_encoder.{name}": f"vision_tower.{name}" for name in ("ln_pre", "patch_conv")},
    **{
        f"vision_encoder.transformer.layers.#.{old}": f"vision_tower.transformer.layers.#.{new}"
        for old, new in _IN_TOWER.items()
    },
}
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
# These calibrate the cache, which a conversion does not carry over.
_OF_CACHE = re.compile(r".*\.(q|k|v|kv)_fake_quantizer\.qscale_act")


def renamed(uri: str, tensors: Mapping[str, Tensor], params: Params) -> dict[str, Tensor]:
    table = _LANGUAGE
    if params.vision_encoder:
        table = {old: f"language_model.{new}" for old, new in table.items()} | _VISION
    made: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if _OF_CACHE.fullmatch(name):
            continue
        module, _, parameter = name.rpartition(".")
        if (new := table.get(_NUMBER.sub("#", module))) is None:
            raise CheckpointError(
                ErrorCode.UNUSED_TENSOR,
                f"{uri} holds {name}, for which the model of its params.json has no place; start "
                "from the model's files for transformers",
            )
        new = new.replace("#", "{}").format(*_NUMBER.findall(module)) + f".{parameter}"
        made[new] = RowRange(new, tensor.shape, tensor)
    return made


def with_halved_heads(uri: str, tensors: Mapping[str, Tensor], params: Params) -> dict[str, Tensor]:
    """Mistral rotates neighbouring rows of a head together, and transformers its two halves."""
    made = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith((".q_proj.weight", ".k_proj.weight")):
            head, vision = params.head_size, params.vision_encoder
            if vision and name.startswith("vision_tower."):
                head = vision.hidden_size // vision.num_attention_heads
            if len(tensor.shape) != 2 or not head or head % 2 or tensor.rows % head:
                raise CheckpointError(
                    ErrorCode.WRONG_SHAPE,
                    f"{uri}: {name} is {list(tensor.shape)}, and params.json calls for heads of "
                    f"{head} rows; correct whichever is wrong",
                )
            made[name] = PickedRows(tensor, head, np.arange(head).reshape(-1, 2).T.reshape(-1))
    return made
