"""Layers that runtimes fuse into one matrix, and that so need one fate and one per-tensor scale."""

from collections.abc import Iterable

from weighbridge.tensor import Tensor

_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("to_q", "to_k", "to_v"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
)
_LEADERS = {f"{member}.weight": group[0] for group in _FUSED for member in group}


def fused_groups(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Every tensor in one group, most of them alone. A group stands where its first member did."""
    groups: dict[tuple[str, str | None], list[Tensor]] = {}
    for tensor in tensors:
        *parents, layer, parameter = ["", *tensor.name.split(".")]
        leader = _LEADERS.get(f"{layer}.{parameter}")
        key = (".".join(parents), leader) if leader else (tensor.name, None)
        groups.setdefault(key, []).append(tensor)
    return list(groups.values())
