"""Reads a model's sizes from its config, for the SGLang classes that the layout follows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from weighbridge.checkpoint import CONFIG_NAME, Checkpoint
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError, RequestError

_MAX_SIZE = 1 << 24


class SglangClass(NamedTuple):
    name: str
    has_qk_norm: bool = False
    has_kv_scales: bool = False
    """Its attention has a k_scale and a v_scale when the model is FP8."""


_CLASSES = {
    "llama": SglangClass("LlamaForCausalLM", has_kv_scales=True),
    "mistral": SglangClass("MistralForCausalLM", has_kv_scales=True),
    "qwen2": SglangClass("Qwen2ForCausalLM", has_kv_scales=True),
    "qwen3": SglangClass("Qwen3ForCausalLM", has_qk_norm=True),
    "qwen3_moe": SglangClass("Qwen3MoeForCausalLM", has_qk_norm=True),
}


@dataclass(frozen=True)
class Architecture:
    sglang_class: SglangClass
    layers: int
    vocabulary: int
    hidden: int
    intermediate: int
    """This is the width of one expert, if there are experts."""

    experts: int
    heads: int
    kv_heads: int
    head_size: int
    has_qkv_bias: bool
    has_output_bias: bool
    is_tied: bool


def unsupported_model(checkpoint: Checkpoint, reason: str) -> RequestError:
    return RequestError(
        ErrorCode.UNSUPPORTED_FAMILY,
        f"target.layout: `sglang` cannot hold {checkpoint.uri}: {reason}; use the layout `tensors`",
    )


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    """Reads the config as SGLang does, which is not always as transformers does."""
    config = checkpoint.config
    if config is None:
        raise CheckpointError(
            ErrorCode.MISSING_CONFIG,
            f"{checkpoint.uri} has no {CONFIG_NAME}, which the layout `sglang` needs; set "
            "`config_from`, or use the layout `tensors`",
        )
    family = _supported_family(checkpoint, config)

    def size(key: str, default: Any = None) -> int:
        value = default if config.get(key) is None else config[key]
        if type(value) is not int or not 0 < value <= _MAX_SIZE:
            raise CheckpointError(
                ErrorCode.INVALID_CONFIG,
                f"{checkpoint.uri}: `{key}` in {CONFIG_NAME} is {value!r}; set the model's size",
            )
        return value

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    head_size = size("head_dim", 128 if family == "qwen3" else hidden // heads)
    if family == "qwen2" and head_size != hidden // heads:
        raise unsupported_model(checkpoint, "SGLang's Qwen2 ignores `head_dim` on a CPU")
    is_sparse = family == "qwen3_moe"
    if is_sparse and (config.get("mlp_only_layers") or size("decoder_sparse_step", 1) != 1):
        raise unsupported_model(checkpoint, "SGLang's Qwen3-MoE has no dense layers")
    has_bias = bool(config.get("attention_bias") or config.get("bias"))
    model = Architecture(
        sglang_class=_CLASSES[family],
        layers=size("num_hidden_layers"),
        vocabulary=size("vocab_size"),
        hidden=hidden,
        intermediate=size("moe_intermediate_size" if is_sparse else "intermediate_size"),
        experts=size("num_experts", config.get("num_local_experts")) if is_sparse else 0,
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_size=head_size,
        has_qkv_bias=has_bias or family == "qwen2",
        has_output_bias=has_bias and family != "qwen2",
        is_tied=bool(config.get("tie_word_embeddings")),
    )
    _require_enough_tensors(checkpoint, model)
    return model


def _supported_family(checkpoint: Checkpoint, config: dict[str, Any]) -> str:
    if checkpoint.setting("kv_lora_rank"):
        raise unsupported_model(
            checkpoint, "SGLang's sharded_state loader fails on multi-head latent attention (MLA)"
        )
    family, classes = str(config.get("model_type")), config.get("architectures")
    if family not in _CLASSES:
        known = ", ".join(_CLASSES)
        raise unsupported_model(checkpoint, f"its family is {family}, and the layout knows {known}")
    if classes and classes != [_CLASSES[family].name]:
        raise unsupported_model(checkpoint, f"it is a {classes}, not a {_CLASSES[family].name}")
    return family


def _require_enough_tensors(checkpoint: Checkpoint, model: Architecture) -> None:
    """Planning takes time for each expert of each layer, so their count must not be made up."""
    shapes = [tensor.shape for tensor in checkpoint.tensors.values() if 0 not in tensor.shape]
    matrices = sum(shape[0] if len(shape) == 3 else 1 for shape in shapes)
    if model.layers * max(model.experts, 1) > matrices:
        raise CheckpointError(
            ErrorCode.MISSING_TENSOR,
            f"{checkpoint.uri} has too few tensors for the layers and experts that {CONFIG_NAME} "
            "calls for; check that the two belong together",
        )
