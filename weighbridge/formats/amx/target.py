"""The `amx` target."""

from weighbridge.blueprint import Blueprint
from weighbridge.checkpoint import Checkpoint
from weighbridge.errors import RequestError
from weighbridge.formats.amx import sglang_target, tensors_target
from weighbridge.request import AmxTarget

_LAYOUTS = {"sglang": sglang_target.design, "tensors": tensors_target.design}


def design(source: Checkpoint, target: AmxTarget) -> Blueprint:
    if source.format.startswith("amx-"):
        raise RequestError(
            "already_packed",
            f"{source.uri} is already packed for AMX; pack the original model, or convert this "
            "one back with the `torch` target first",
        )
    return _LAYOUTS[target.layout](source, target)
