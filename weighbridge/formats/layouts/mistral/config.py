"""Makes a config.json from Mistral's `params.json`."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from weighbridge.checkpoint import Config
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError

Size = Annotated[int, Field(gt=0)]

_CLASSES = {
    "mistral": "MistralForCausalLM",
    "ministral": "MinistralForCausalLM",
    "ministral3": "Ministral3ForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "mistral4": "Mistral4ForCausalLM",
}
# Only Mistral's own server, or an image processor, reads these.
_WITHOUT_EFFECT = """
    max_batch_size max_seq_len dtype lora max_image_size image_break_token_id image_end_token_id
    expert_parallel expert_model_parallel
"""


class _Part(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)


class _Experts(_Part):
    num_experts: Size
    num_experts_per_tok: Size
    num_shared_experts: int = 0
    expert_hidden_dim: Size | None = None
    first_k_dense_replace: int = 0
    routed_scale: float = 1.0
    num_expert_groups: Size = 1
    num_expert_groups_per_tok: Size = 1
    route_every_n: Literal[1] = 1


class _Yarn(_Part):
    factor: float
    original_max_position_embeddings: Size
    beta: float = 32.0
    alpha: float = 1.0
    apply_scale: bool = True


class _QueryScaling(_Part):
    original_max_position_embeddings: Size
    beta: float


class _Vision(_Part):
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    image_size: Size
    patch_size: Size
    num_channels: Size = 3
    rope_theta: float = 1e4
    image_token_id: int = 10
    adapter_bias: bool = True
    spatial_merge_size: Size = 1
    mm_projector_id: str = ""
    add_pre_mm_projector_layer_norm: bool = False


class Params(_Part):
    dim: Size
    n_layers: Annotated[int, Field(gt=0, le=100_000)]
    n_heads: Size
    n_kv_heads: Size
    hidden_dim: Size
    vocab_size: Size
    norm_eps: float
    head_dim: Size | None = None
    rope_theta: float | None = None
    max_position_embeddings: Size = 128_000
    tied_embeddings: bool = False
    sliding_window: Size | list[Size | None] | None = None
    moe: _Experts | None = None
    yarn: _Yarn | None = None
    llama_4_scaling: _QueryScaling | None = None
    vision_encoder: _Vision | None = None
    quantization: Config | None = None
    quantization_config: Config | None = None
    q_lora_rank: Size | None = None
    kv_lora_rank: Size | None = None
    qk_nope_head_dim: Size | None = None
    qk_rope_head_dim: Size | None = None
    v_head_dim: Size | None = None

    @property
    def family(self) -> str:
        if self.moe:
            return "mistral4" if self.kv_lora_rank else "mixtral"
        if self.llama_4_scaling:
            return "ministral3"
        return "ministral" if isinstance(self.sliding_window, list) else "mistral"

    @property
    def head_size(self) -> int:
        return self.head_dim or self.dim // self.n_heads

    def unread(self) -> list[str]:
        """Returns the settings that are given, and for which the config has no place."""
        parts = (self, self.moe, self.yarn, self.llama_4_scaling, self.vision_encoder)
        extras = (item for part in parts if part for item in (part.model_extra or {}).items())
        unread = [key for key, value in extras if value and key not in _WITHOUT_EFFECT.split()]
        # transformers would scale only the rotated part of latent attention's heads.
        return unread + ["apply_scale"] * bool(
            self.kv_lora_rank and self.yarn and self.yarn.apply_scale
        )


def parse_params(uri: str, written: Config) -> Params:
    try:
        return Params.model_validate(written)
    except ValidationError as error:
        first = error.errors()[0]
        raise CheckpointError(
            ErrorCode.INVALID_CONFIG,
            f"{uri} has no usable `{'.'.join(map(str, first['loc']))}` ({first['msg']}); correct "
            "it, or start from the model's files for transformers",
        ) from None


def config_of(params: Params, dtype: str) -> Config:
    text = _text_config(params) | {"dtype": dtype}
    if (vision := params.vision_encoder) is None:
        return {"architectures": [_CLASSES[params.family]], **text}
    is_merging = vision.mm_projector_id == "patch_merge"
    sizes = "hidden_size intermediate_size num_hidden_layers num_attention_heads image_size"
    tower = vision.model_dump(include={*sizes.split(), "patch_size", "num_channels", "rope_theta"})
    return {
        "architectures": [f"{'Mistral3' if is_merging else 'Llava'}ForConditionalGeneration"],
        "model_type": "mistral3" if is_merging else "llava",
        "dtype": dtype,
        "tie_word_embeddings": params.tied_embeddings,
        "text_config": text,
        "vision_config": {
            "model_type": "pixtral",
            "hidden_act": "silu",
            "head_dim": vision.hidden_size // vision.num_attention_heads,
            **tower,
        },
        "image_token_index": vision.image_token_id,
        "multimodal_projector_bias": vision.adapter_bias,
        "projector_hidden_act": "gelu",
        "vision_feature_layer": -1,
        **(
            {"spatial_merge_size": vision.spatial_merge_size}
            if is_merging
            else {"vision_feature_select_strategy": "full"}
        ),
    }


def _text_config(params: Params) -> Config:
    config: Config = {
        "model_type": params.family,
        "vocab_size": params.vocab_size,
        "hidden_size": params.dim,
        "intermediate_size": params.hidden_dim,
        "num_hidden_layers": params.n_layers,
        "num_attention_heads": params.n_heads,
        "num_key_value_heads": params.n_kv_heads,
        "head_dim": params.head_size,
        "hidden_act": "silu",
        "rms_norm_eps": params.norm_eps,
        "max_position_embeddings": params.max_position_embeddings,
        "tie_word_embeddings": params.tied_embeddings,
        "rope_parameters": _rope(params),
        "sliding_window": params.sliding_window,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if isinstance(windows := params.sliding_window, list):
        kinds = ["sliding_attention" if size else "full_attention" for size in windows or [None]]
        config["layer_types"] = [kinds[n % len(kinds)] for n in range(params.n_layers)]
        config["sliding_window"] = next(filter(None, windows), None)
    if (moe := params.moe) and params.family == "mixtral":
        config["num_local_experts"] = moe.num_experts
        config["intermediate_size"] = moe.expert_hidden_dim or params.hidden_dim
    elif moe:
        latent = "q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim"
        config |= params.model_dump(include=set(latent.split())) | {
            "n_routed_experts": moe.num_experts,
            "n_shared_experts": moe.num_shared_experts,
            "moe_intermediate_size": moe.expert_hidden_dim,
            "first_k_dense_replace": moe.first_k_dense_replace,
            "routed_scaling_factor": moe.routed_scale,
            "n_group": moe.num_expert_groups,
            "topk_group": moe.num_expert_groups_per_tok,
            "norm_topk_prob": True,
            "rope_interleave": True,
        }
    return config | ({"num_experts_per_tok": moe.num_experts_per_tok} if moe else {})


def _rope(params: Params) -> Config:
    # The first release gave no theta, and its code takes this one only beside a window.
    theta = params.rope_theta or (1e4 if params.sliding_window else 1e6)
    rope: Config = {"rope_type": "default", "rope_theta": theta}
    if yarn := params.yarn:
        rope |= {
            "rope_type": "yarn",
            "factor": yarn.factor,
            "original_max_position_embeddings": yarn.original_max_position_embeddings,
            "beta_fast": yarn.beta,
            "beta_slow": yarn.alpha,
        }
        # With both of these, transformers leaves the sines and cosines unscaled.
        rope |= {} if yarn.apply_scale else {"mscale": 1.0, "mscale_all_dim": 1.0}
    if scaling := params.llama_4_scaling:
        rope["llama_4_scaling_beta"] = scaling.beta
        rope.setdefault(
            "original_max_position_embeddings", scaling.original_max_position_embeddings
        )
    return rope


def quantization_of(params: Params) -> Config | None:
    declared = params.quantization or params.quantization_config
    if not declared or "quant_method" in declared:
        return declared
    if declared.get("qformat_weight") != "fp8_e4m3":
        return {"quant_method": f"Mistral's {str(declared.get('qformat_weight'))[:40]}"}
    is_static = declared.get("qscheme_act") in ("TENSOR", None)
    fp8: Config = {"quant_method": "fp8", "activation_scheme": "static" if is_static else "dynamic"}
    if declared.get("qscheme_weight") == "BLOCK":
        fp8["weight_block_size"] = [declared.get("block_size_out"), declared.get("block_size_in")]
    return fp8
