"""The errors for a quantized checkpoint that cannot be read."""

from weighbridge.checkpoint.checkpoint import Checkpoint, Config
from weighbridge.checkpoint.tensor import Tensor
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError


def unsupported(stored: Checkpoint, what: str) -> CheckpointError:
    return CheckpointError(
        ErrorCode.UNSUPPORTED_QUANTIZATION,
        f"{stored.uri} {what}, which cannot be read; start from the model's unquantized weights",
    )


def inconsistent(stored: Checkpoint, problem: str, tensor: Tensor | None = None) -> CheckpointError:
    """`problem` is a clause or, if a tensor is at fault, what follows its name in one."""
    clause = f"{tensor.name} {problem}" if tensor else problem
    message = f"{stored.uri}: {clause}; export it again, or start from the unquantized weights"
    name = tensor.name if tensor else None
    return CheckpointError(ErrorCode.INCONSISTENT_CHECKPOINT, message, name)


def contradicted(stored: Checkpoint, tensor: Tensor, problem: str) -> CheckpointError:
    """Returns the error for a tensor that is not as the config says. Either may be at fault."""
    message = (
        f"{stored.uri}: {tensor.name} {problem}; correct `quantization_config` if that is wrong, "
        "or else export it again"
    )
    return CheckpointError(ErrorCode.INCONSISTENT_CHECKPOINT, message, tensor.name)


def listed_modules(stored: Checkpoint, declared: Config, *keys: str) -> list[str]:
    """Returns the list under the first of `keys` that has one."""
    for key in keys:
        if listed := declared.get(key):
            if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
                raise inconsistent(stored, f"`{key}` in its config is no list of module names")
            return listed
    return []
