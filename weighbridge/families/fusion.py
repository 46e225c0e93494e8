"""How runtimes fuse a model's linear layers into one matrix, and split them between ranks."""

from collections.abc import Iterable

from weighbridge.checkpoint import Tensor

FUSIONS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "query_key_value": ("query", "key", "value"),
    "wqkv": ("wq", "wk", "wv"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "c_fc_01": ("c_fc_0", "c_fc_1"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_wqa_wkv": ("wq_a", "wkv"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "to_qkv": ("to_q", "to_k", "to_v"),
    "add_kv_proj": ("add_q_proj", "add_k_proj", "add_v_proj"),
}
"""Lists each fused layer's members, in the order of its rows. They share a scheme and a scale."""

LATENT_LAYERS = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
"""These make up multi-head latent attention."""

SPLIT_BY_ROWS = {"q_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj", "w1", "w3", "fc1"}
SPLIT_BY_ROWS |= {"dense_h_to_4h", "fc_in", "c_fc", "query_key_value", "linear_left", "g_proj"}
SPLIT_BY_COLUMNS = {"o_proj", "out_proj", "down_proj", "w2", "fc2"}
SPLIT_BY_COLUMNS |= {"dense", "dense_4h_to_h", "fc_out", "c_proj"}

_FUSED_INTO = {member: fused for fused, members in FUSIONS.items() for member in members}


def layer_name(tensor: Tensor) -> str:
    """Returns the last word of a weight's module, such as `q_proj`, or "" for another tensor."""
    module, _, parameter = tensor.name.rpartition(".")
    return module.rpartition(".")[2] if parameter == "weight" else ""


def fusion_key(tensor: Tensor) -> tuple[str, int]:
    """Returns what only the members of one fused layer have in common."""
    if fused := _FUSED_INTO.get(layer := layer_name(tensor)):
        # In cross-attention the query has an input of its own, and may have another width.
        return tensor.name.removesuffix(f"{layer}.weight") + fused, tensor.cols
    return tensor.name, -1


def fused_groups(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Puts every tensor in a group, most of them alone. A group stands where its first did."""
    groups: dict[tuple[str, int], list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(fusion_key(tensor), []).append(tensor)
    return list(groups.values())


def ends_fused_matrix(tensor: Tensor) -> bool:
    layer = layer_name(tensor)
    return layer in _FUSED_INTO and FUSIONS[_FUSED_INTO[layer]][-1] == layer
