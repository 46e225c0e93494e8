"""Sums up an inspected checkpoint's tensors by their types."""

import math
from collections.abc import Iterable

from weighbridge.contract.inspection import InspectedTensor, Inspection, TypeShare
from weighbridge.storage.snapshot import Snapshot


def summarize(
    snapshot: Snapshot,
    format: str,
    family: str | None,
    found: Iterable[InspectedTensor],
    metadata: dict[str, str | int | float | bool],
    obstacle: str | None,
) -> Inspection:
    tensors = list(found)
    by_type: dict[str, list[InspectedTensor]] = {}
    for tensor in tensors:
        by_type.setdefault(tensor.type, []).append(tensor)
    shares = [
        TypeShare(
            type=name,
            tensors=len(group),
            parameters=sum(math.prod(tensor.shape) for tensor in group),
            bytes=sum(tensor.bytes or 0 for tensor in group),
        )
        for name, group in by_type.items()
    ]
    return Inspection(
        source=snapshot.uri,
        format=format,
        family=family or None,
        parameters=sum(share.parameters for share in shares),
        bytes=sum(share.bytes for share in shares),
        types=sorted(shares, key=lambda share: -share.bytes),
        tensors=tensors,
        metadata=metadata,
        obstacle=obstacle,
    )
