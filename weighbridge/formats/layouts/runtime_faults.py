"""The faults of runtimes that several layouts share.

What follows from the layout alone, which the user chose, is `info`. What depends on the model is a
warning.
"""

from collections.abc import Iterator, Sequence

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.contract.finding_codes import Cause, FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.catalog import text_family_of
from weighbridge.families.experts import expert_stack_of
from weighbridge.families.fusion import fused_groups, layer_name
from weighbridge.families.parallelism import misaligned_layer
from weighbridge.families.roles import Role, role_of
from weighbridge.formats.layouts.layout import Outline
from weighbridge.formats.schemes.fp8 import Fp8Tensor
from weighbridge.formats.schemes.scheme import Scheme
from weighbridge.storage.storable import storable

USE_CHANNELS = "use `granularity: channel` in the compressed-tensors layout"
_SAVED_FUSED = ("qkv_proj", "gate_up_proj", "query_key_value")


def fused_layer_warnings(outline: Outline[Scheme]) -> Iterator[Finding]:
    fused = next((each for each in outline.weights if layer_name(each) in _SAVED_FUSED), None)
    if fused and outline.scheme.has_one_scale:
        message = (
            f"{fused.name} is stored fused, with one scale. Some SGLang releases apply it to the "
            "first part only; replay the report's prompts against your server."
        )
        yield finding("info", FindingCode.FUSED_WITH_ONE_SCALE, message, fused.name)
    if weight := misaligned_layer(outline.weights, outline.scheme.block):
        message = (
            f"vLLM refuses this model: {weight.name} is fused with another layer, and its rows "
            f"do not fill blocks of {outline.scheme.block[0]}; {USE_CHANNELS}."
        )
        yield finding("warn", FindingCode.VLLM_REFUSES, message, weight.name)


def expert_warnings(
    outline: Outline[Scheme],
    problem: str | None = None,
    code: FindingCode = FindingCode.TRANSFORMERS_MISREADS,
) -> Iterator[Finding]:
    """`problem` says what transformers does wrong with experts of this scheme, if anything."""
    expert = next((weight for weight in outline.weights if expert_stack_of(weight.name)), None)
    if text_family_of(outline.source).loads_only_stacks:
        code = FindingCode.TRANSFORMERS_MISREADS
        problem = "expects this family's experts stacked, and leaves single ones unloaded"
    if expert and problem:
        yield finding("warn", code, f"transformers 5.27 {problem}.", expert.name)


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
