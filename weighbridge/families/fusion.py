"""Layers that runtimes fuse into one matrix, and that so need one fate and one per-tensor scale."""

from collections.abc import Iterable

from weighbridge.checkpoint import Tensor

_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("c_fc_0", "c_fc_1"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("to_q", "to_k", "to_v"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
)
_LEADERS = {f"{member}.weight": group[0] for group in _FUSED for member in group}
_LAST_MEMBERS = tuple(f".{group[-1]}.weight" for group in _FUSED)


def fused_groups(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Every tensor in one group, most of them alone. A group stands where its first member did."""
    groups: dict[tuple[str, str | None, int], list[Tensor]] = {}
    for tensor in tensors:
        *parents, layer, parameter = ["", *tensor.name.split(".")]
        leader = _LEADERS.get(f"{layer}.{parameter}")
        # In cross-attention the query has an input of its own, and may have another width.
        key = (".".join(parents), leader, tensor.cols) if leader else (tensor.name, None, 0)
        groups.setdefault(key, []).append(tensor)
    return list(groups.values())


def ends_fused_matrix(tensor: Tensor) -> bool:
    return tensor.name.endswith(_LAST_MEMBERS)
