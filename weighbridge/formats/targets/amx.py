"""The `amx` target packs weights for SGLang's kernels, in one of two layouts."""

from weighbridge.checkpoint import Checkpoint
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.targets import AmxTarget
from weighbridge.formats.layouts.amx import sglang_target, tensors_target
from weighbridge.formats.layouts.amx.unpacking import SGLANG_FORMAT, TENSORS_FORMAT
from weighbridge.writing.blueprint import Blueprint

_LAYOUTS = {"sglang": sglang_target.design, "tensors": tensors_target.design}


def design(source: Checkpoint, target: AmxTarget) -> Blueprint:
    if source.format in (SGLANG_FORMAT, TENSORS_FORMAT):
        raise RequestError(
            ErrorCode.ALREADY_PACKED,
            f"{source.uri} is already packed for AMX; pack the original model, or convert this "
            "one back with the `torch` target first",
        )
    return _LAYOUTS[target.layout](source, target)
