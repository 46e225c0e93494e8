"""What kind of layer a weight belongs to, told from its name and shape."""

import re
from enum import StrEnum

from weighbridge.checkpoint import Checkpoint
from weighbridge.errors import CheckpointError
from weighbridge.tensor import Tensor


class Role(StrEnum):
    LINEAR = "a linear layer"
    HEAD = "an output head"
    EMBEDDING = "an embedding"
    ROUTER = "a router"
    OTHER = "not the weight of a linear layer"


_BY_MODULE_NAME = (
    (Role.HEAD, re.compile(r"(.*\.)?(lm_head|embed_out|score|classifier)|output")),
    (Role.EMBEDDING, re.compile(r"(.*\.)?(\w*embed\w*|wte|wpe|shared|\w*attention_bias)(\.\d+)?")),
    (Role.ROUTER, re.compile(r".*\.(gate|router|router\.\w+|shared_expert_gate)")),
    (Role.OTHER, re.compile(r"(.*\.)?\w*(norm|conv)\w*(\.\d+)?")),
)
# Their Conv1D layers store [in, out], which runtimes neither quantize nor scale rightly.
CONV1D_FAMILIES = {"gpt2", "openai-gpt", "imagegpt", "gpt-sw3", "decision_transformer"}


def module_of(tensor_name: str) -> str:
    return tensor_name.removesuffix(".weight")


def is_matrix(tensor: Tensor) -> bool:
    return tensor.name.endswith(".weight") and len(tensor.shape) == 2 and tensor.is_float


def role_of(tensor: Tensor) -> Role:
    if not is_matrix(tensor) or 0 in tensor.shape:
        return Role.OTHER
    module = module_of(tensor.name)
    return next((role for role, names in _BY_MODULE_NAME if names.fullmatch(module)), Role.LINEAR)


def has_tied_head(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.setting("tie_word_embeddings")) or not any(
        role_of(tensor) is Role.HEAD for tensor in checkpoint.tensors.values()
    )


def require_quantizable(checkpoint: Checkpoint) -> None:
    family = str(checkpoint.setting("model_type"))
    if family in CONV1D_FAMILIES:
        raise CheckpointError(
            "unsupported_family",
            f"{checkpoint.uri} is a {family} model, whose Conv1D layers no runtime reads as "
            "quantized; use the `torch` target",
        )
    for tensor in checkpoint.tensors.values():
        if len(tensor.shape) == 3 and "expert" in tensor.name:
            raise CheckpointError(
                "unsupported_family",
                f"{tensor.name} holds stacked experts; save the model with one tensor per expert",
            )
