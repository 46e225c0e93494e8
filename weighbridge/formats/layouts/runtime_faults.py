"""Finds faults in a stored checkpoint that no values show, and that several layouts share."""

from collections.abc import Iterator, Sequence

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.contract.finding_codes import Cause, FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.fusion import fused_groups
from weighbridge.families.roles import Role, role_of
from weighbridge.formats.schemes.fp8 import Fp8Tensor
from weighbridge.storage.storable import storable


def unloadable(tensors: Sequence[Tensor], cause: Cause, problem: str) -> Iterator[Finding]:
    if tensors:
        others = f" ({len(tensors)} tensors are like it)" if len(tensors) > 1 else ""
        message = f"{tensors[0].name} {problem}{others}"
        yield finding("fail", FindingCode.UNLOADABLE, message, tensors[0].name, cause)


@storable
def embedding_faults(checkpoint: Checkpoint, is_ours: bool) -> Iterator[Finding]:
    """Of our own output, the plan has already said where a runtime would refuse it."""
    quantized = () if is_ours else (t for t in checkpoint.tensors.values() if t.encoding.quantized)
    yield from unloadable(
        [tensor for tensor in quantized if role_of(tensor) is Role.EMBEDDING],
        Cause.QUANTIZED_EMBEDDING,
        "is an embedding: loaders drop its scale and use the bare codes; add it to the layers that "
        "are left out",
    )


@storable
def fusing_faults(checkpoint: Checkpoint, is_ours: bool) -> Iterator[Finding]:
    """These are the faults of a layout whose runtimes fuse layers."""
    yield from embedding_faults(checkpoint, is_ours)
    tensors = () if is_ours else checkpoint.tensors.values()
    for group in fused_groups(t for t in tensors if t.encoding.name == "fp8-tensor"):
        if len({t.scales.read().item() for t in group if isinstance(t, Fp8Tensor)}) > 1:
            message = (
                f"{group[0].name} and the layers that are fused with it have unequal scales. That "
                "is legal: runtimes round them again, to the largest."
            )
            yield finding("info", FindingCode.UNEQUAL_SCALES, message, group[0].name)
            return
