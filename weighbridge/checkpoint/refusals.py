"""The errors for a quantized checkpoint that cannot be read."""

from collections.abc import Mapping
from typing import Any

from weighbridge.checkpoint.checkpoint import Checkpoint
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError


def listed_modules(stored: Checkpoint, quantization: Mapping[str, Any], *keys: str) -> list[str]:
    """The list under the first of `keys` that has one."""
    for key in keys:
        if listed := quantization.get(key):
            if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
                raise inconsistent(stored, f"`{key}` in its config is no list of module names")
            return listed
    return []


def unsupported(stored: Checkpoint, what: str) -> CheckpointError:
    return CheckpointError(
        ErrorCode.UNSUPPORTED_QUANTIZATION,
        f"{stored.uri} {what}, which cannot be read; start from the model's unquantized weights",
    )


def inconsistent(stored: Checkpoint, problem: str) -> CheckpointError:
    """`problem` starts with the name of the tensor at fault, if one is."""
    error = CheckpointError(
        ErrorCode.INCONSISTENT_CHECKPOINT,
        f"{stored.uri}: {problem}; export it again, or start from the unquantized weights",
    )
    subject = problem.partition(" ")[0]
    error.tensor = subject if subject in stored.tensors else None
    return error
