"""Chooses, for both layouts, whether a weight is cast, quantized, or keeps its FP8 codes."""

from collections import Counter
from collections.abc import Iterable, Sequence

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.contract.job import Action
from weighbridge.contract.targets import AmxTarget
from weighbridge.formats.layouts.amx.packing import Treatment, has_amx_blocks
from weighbridge.writing.stored import plain_dtype
from weighbridge_kernels.dtypes import BF16, F16, F32, DType


def choose_treatment(weights: Sequence[Tensor], target: AmxTarget, may_quantize: bool) -> Treatment:
    """Returns the one treatment that these weights share."""
    if not may_quantize:
        return "floats"
    if target.quantize != "int8" and all(map(has_amx_blocks, weights)):
        return "kept"
    return "floats" if target.quantize == "none" else target.quantize


def describe(treatment: Treatment, float_dtype: DType) -> tuple[Action, str]:
    """Returns the action of a packed weight's fate, and the start of its reason."""
    return {
        "floats": (Action.PACK, f"packed as {float_dtype}"),
        "kept": (Action.PACK, "packed with its FP8 codes and scales unchanged"),
        "int8": (Action.QUANTIZE, "packed as int8 with a scale per channel"),
        "fp8": (Action.QUANTIZE, "packed as FP8 with a scale per block"),
    }[treatment]


def half_dtype(source: Checkpoint) -> DType:
    """Returns float16 for a model that is mostly float16, and bfloat16 for all others."""
    sizes: Counter[DType] = Counter()
    for tensor in source.tensors.values():
        sizes[plain_dtype(tensor, source)] += tensor.rows * tensor.cols
    return F16 if sizes.most_common(1)[0][0] == F16 else BF16


def nothing_to_quantize(source: Checkpoint) -> RequestError:
    return RequestError(
        ErrorCode.NOTHING_TO_QUANTIZE,
        f"{source.uri} has no linear layer left to quantize; check `target.skip`, or leave "
        "`quantize` out",
    )


def rounding_findings(cast: Iterable[Tensor], dtype: DType) -> list[Finding]:
    """Says which of the tensors that are stored as `dtype` lose digits by it."""
    rounded: dict[DType, list[str]] = {}
    for tensor in cast:
        if tensor.dtype != dtype and not tensor.encoding.quantized:
            rounded.setdefault(tensor.dtype, []).append(tensor.name)
    return [
        finding(
            "info",
            FindingCode.CAST_TO_FLOAT16 if dtype == F16 else FindingCode.CAST_TO_BFLOAT16,
            f"{len(names)} {wide} tensors, such as {names[0]}, are cast to {dtype}: "
            + ("AMX has no float32." if wide == F32 else "the model has one dtype."),
        )
        for wide, names in rounded.items()
    ]
