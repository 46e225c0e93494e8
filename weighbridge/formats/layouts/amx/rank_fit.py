"""Which tensor-parallel sizes SGLang can run a model at, and why not the others."""

import math
from collections.abc import Mapping

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.formats.layouts.amx.architecture import Architecture
from weighbridge.formats.layouts.amx.parameters import Parameter, rank_parameters
from weighbridge.formats.schemes.fp8 import BLOCK
from weighbridge_kernels import amx
from weighbridge_kernels.dtypes import E4M3, DType


def require_fit(model: Architecture, tp: int, quantized: Mapping[str, DType]) -> None:
    """`quantized` has the dtype of each quantized parameter's codes."""
    problem = _problem(model, tp, quantized)
    if problem is None:
        return
    common = math.gcd(model.heads, model.kv_heads)
    divisors = [size for size in range(1, common + 1) if common % size == 0]
    if fitting := [str(size) for size in divisors if not _problem(model, size, quantized)]:
        raise RequestError(
            ErrorCode.INVALID_REQUEST,
            f"target.tp: {tp} does not fit, as {problem}; those that do are {', '.join(fitting)}",
        )
    cure = "another `quantize`, or " if quantized and not _problem(model, 1, {}) else ""
    raise RequestError(
        ErrorCode.UNSUPPORTED_SHAPE,
        f"target.layout: no `tp` fits this model in `sglang`, as {_problem(model, 1, quantized)}; "
        f"use {cure}the layout `tensors`",
    )


def _problem(model: Architecture, tp: int, quantized: Mapping[str, DType]) -> str | None:
    if model.heads % tp or model.kv_heads % tp:
        return f"it must divide the {model.heads} query heads and {model.kv_heads} key-value heads"
    parameters = rank_parameters(model, tp, E4M3 in quantized.values())
    experts = [parameter for parameter in parameters if parameter.has_experts][:2]
    if len(left := [parameter for parameter in experts if parameter.obstacle]) == 1:
        return (
            f"SGLang would leave a MoE layer half packed: {left[0].name} does not qualify "
            f"({left[0].obstacle}), and its partner does"
        )
    problems = (
        _quantized_problem(p, tp, quantized[p.name]) for p in parameters if p.name in quantized
    )
    return next(filter(None, problems), None)


def _quantized_problem(parameter: Parameter, tp: int, codes: DType) -> str | None:
    if obstacle := amx.obstacle(parameter.shape, codes):
        return f"quantized layers run only packed, and a rank's {parameter.name} is not: {obstacle}"
    fused = parameter.matrices[0]
    for member in fused if codes == E4M3 and (tp > 1 or len(fused) > 1) else ():
        size = member.held[member.split == "cols"]
        if size % BLOCK[0]:
            return (
                f"SGLang needs whole FP8 blocks of {BLOCK[0]}, and a rank would hold {size} "
                f"channels of {member.name}"
            )
    return None
