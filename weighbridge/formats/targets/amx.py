"""The `amx` target."""

from weighbridge.checkpoint import Checkpoint
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.targets import AmxTarget
from weighbridge.formats.layouts.amx import sglang_target, tensors_target
from weighbridge.writing.blueprint import Blueprint

_LAYOUTS = {"sglang": sglang_target.design, "tensors": tensors_target.design}


def design(source: Checkpoint, target: AmxTarget) -> Blueprint:
    if source.format.startswith("amx-"):
        raise RequestError(
            ErrorCode.ALREADY_PACKED,
            f"{source.uri} is already packed for AMX; pack the original model, or convert this "
            "one back with the `torch` target first",
        )
    return _LAYOUTS[target.layout](source, target)
