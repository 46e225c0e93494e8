"""The `int4` and `int8` targets, which keep a source's integer codes wherever they can."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.checkpoint.config import model_dtype
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.contract.targets import Int4Target, Int8Target, RoundingTarget
from weighbridge.families.fusion import layer_name
from weighbridge.formats.layouts.compressed_tensors.layout import CompressedTensors
from weighbridge.formats.schemes.integers.repacking import integers_in
from weighbridge.formats.schemes.integers.scheme import Integers
from weighbridge.formats.targets.quantizing import (
    Uniform,
    design_quantized,
    selection,
)
from weighbridge.writing.blueprint import Blueprint
from weighbridge_kernels.dtypes import BF16, F16, DType
from weighbridge_kernels.integers import INT4_GROUP_SIZES

_LAYOUT = CompressedTensors()


def design_int4(source: Checkpoint, target: Int4Target) -> Blueprint:
    smallest = Integers(4, min(INT4_GROUP_SIZES), is_symmetric=False)
    kept, weights = selection(source, target, _LAYOUT, smallest)
    keepable = list(filter(smallest.keeps, weights))
    size = target.group_size or fitting_group_size(weights, keepable)
    scheme = Integers(
        4, size, False, scale_search=target.scale_search, scale_dtype=scale_dtype_of(source)
    )
    symmetric = replace(scheme, is_symmetric=True)
    needs_zeros = any(scheme.keeps(weight) and not symmetric.keeps(weight) for weight in keepable)
    if target.symmetric or (target.symmetric is None and not needs_zeros):
        scheme = symmetric
    return _design(source, target, Uniform(scheme, kept), weights)


def design_int8(source: Checkpoint, target: Int8Target) -> Blueprint:
    is_dynamic = target.activations == "dynamic"
    scheme = Integers(
        8, "channel", scale_dtype=scale_dtype_of(source), has_dynamic_inputs=is_dynamic
    )
    kept, weights = selection(source, target, _LAYOUT, scheme)
    return _design(source, target, Uniform(scheme, kept), weights)


def _design(
    source: Checkpoint,
    target: RoundingTarget,
    assignment: Uniform[Integers],
    weights: Sequence[Tensor],
) -> Blueprint:
    blueprint = design_quantized(source, target, _LAYOUT, assignment)
    notes = _repacking_notes(weights, assignment.scheme)
    return replace(blueprint, findings=[*notes, *blueprint.findings])


def scale_dtype_of(source: Checkpoint) -> DType:
    """Runtimes cast scales to the dtype in which they run, so codes are chosen under those."""
    return F16 if model_dtype(source) == F16 else BF16


def fitting_group_size(weights: Sequence[Tensor], keepable: Sequence[Tensor]) -> int:
    """Returns the largest size that fits every layer, and loses no codes that could be kept."""
    for size in sorted(INT4_GROUP_SIZES, reverse=True):
        is_lossless = all(map(Integers(4, size, is_symmetric=False).keeps, keepable))
        if is_lossless and not any(weight.cols % size for weight in weights):
            return size
    misfits = [weight for weight in weights if weight.cols % min(INT4_GROUP_SIZES)]
    patterns = ", ".join(sorted({f"'*.{layer_name(weight)}'" for weight in misfits}))
    raise RequestError(
        ErrorCode.UNALIGNED_SHAPE,
        f"{misfits[0].name} has {misfits[0].cols} columns, which no group size (128, 64 or 32) "
        f"divides; add {patterns} to `target.skip`, or use `int8`",
    )


def _repacking_notes(weights: Sequence[Tensor], scheme: Integers) -> Iterator[Finding]:
    kept = [held for weight in weights if scheme.keeps(weight) and (held := integers_in(weight))]
    if kept:
        message = (
            f"{len(kept)} of {len(weights)} weights are repacked without loss: they keep the "
            "source's own codes and scales."
        )
        if (dtype := kept[0].scales.dtype) != scheme.scale_dtype:
            message += f" Those are {dtype}, so a run in {scheme.scale_dtype} rounds them slightly."
        yield finding("info", FindingCode.REPACKED, message)
    lost = [w for w in weights if not scheme.keeps(w) and (kept or integers_in(w))]
    if lost:
        message = (
            f"{len(lost)} weights cannot be repacked, and are rounded anew. For {lost[0].name}, "
            f"{_why_not_kept(lost[0], scheme)}. An unquantized source gives the least error."
        )
        yield finding("info", FindingCode.ROUNDED_AGAIN, message, lost[0].name)


def _why_not_kept(weight: Tensor, scheme: Integers) -> str:
    if (held := integers_in(weight)) is None:
        return f"the source has {weight.encoding.name}, but the target has to quantize it"
    if held.codes.width != scheme.bits:
        return f"the source has {held.codes.bits} bits"
    if held.groups:
        return "the source's config lets columns be grouped out of order, which vLLM refuses"
    if held.zeros and scheme.is_symmetric:
        return "the source has zero points, and the target is symmetric"
    size = scheme.group_size(weight.cols)
    return f"the source has groups of {held.group_size} columns, and the target of {size}"
