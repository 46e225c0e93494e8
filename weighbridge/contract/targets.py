"""The formats that a request may ask for, each with its options."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ByteSize, Field, model_validator

from weighbridge.contract.options import ConflictError, Options


def _check_pattern(pattern: str) -> str:
    if pattern.startswith("re:"):
        try:
            re.compile(pattern.removeprefix("re:"))
        except (re.error, OverflowError) as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    return pattern


ModulePattern = Annotated[str, Field(min_length=1, max_length=512), AfterValidator(_check_pattern)]
Rounding = Literal["nearest", "weighted", "compensated"]


class _Target(Options):
    max_shard_size: Annotated[ByteSize, Field(gt=0)] | None = None
    """A shard's size, in bytes or as "2GB". Default: 1 GB, or more to stay within 500 shards."""

    @property
    def calibrates_inputs(self) -> bool:
        return False

    @property
    def calibrates_kv_cache(self) -> bool:
        return False

    @property
    def keeps_stored_names(self) -> bool:
        return False

    @property
    def has_one_scale(self) -> bool:
        return False


class QuantizingTarget(_Target):
    skip: Annotated[tuple[ModulePattern, ...], Field(max_length=1024)] = ()
    """Modules to leave unquantized: globs, or regular expressions after `re:`."""

    quantize_lm_head: bool | None = None
    """Also quantizes the head. Default: false, except in the `scale-weight` layout."""


class RoundingTarget(QuantizingTarget):
    # The default is left out of documents, so that older releases read them.
    rounding: Rounding = Field("nearest", exclude_if=lambda value: value == "nearest")
    """`weighted` fits scales to a calibration text. `compensated`, the best, fits codes too."""

    @model_validator(mode="after")
    def _check_rounding(self) -> Self:
        if self.rounding == "weighted" and not getattr(self, "scale_search", True):
            raise ConflictError(
                "scale_search", "`rounding: weighted` is a search for scales; drop `scale_search`"
            )
        return self


class Fp8Target(RoundingTarget):
    """FP8 E4M3 weights with their scales."""

    format: Literal["fp8"]
    """The format to write."""

    layout: Literal["compressed-tensors", "scale-weight", "deepseek", "modelopt"] = (
        "compressed-tensors"
    )
    """The names and config to write. vLLM, SGLang and transformers load the default."""

    granularity: Literal["channel", "tensor", "block"] | None = None
    """What one scale covers; a block is 128 x 128. The default follows the layout."""

    activations: Literal["dynamic", "static", "none"] = "dynamic"
    """How the runtime quantizes inputs. `static` is calibrated, and the default in `modelopt`."""

    hardware: Literal["any", "gaudi2", "gaudi3"] = "any"
    """The accelerator whose range the codes must fit; `gaudi2` has no code above 240."""

    weight_backoff: Annotated[float, Field(ge=1 / 64, le=1)] | None = None
    """The share of the FP8 range that weights use. Default: 1; 0.5 for Gaudi and `scale-weight`."""

    input_backoff: Annotated[float, Field(ge=1 / 64, le=1)] | None = None
    """The share of the range for static inputs. Default: 1; 0.25 for Gaudi and `scale-weight`."""

    power_of_two_scales: bool = False
    """Rounds each scale up to a power of two (`ue8m0`)."""

    kv_cache: bool = False
    """Also calibrates scales for an FP8 KV cache."""

    @property
    def calibrates_inputs(self) -> bool:
        return self.activations == "static"

    @property
    def calibrates_kv_cache(self) -> bool:
        return self.kv_cache

    @property
    def has_one_scale(self) -> bool:
        return (self.granularity or self.default_granularity) == "tensor"

    @property
    def default_granularity(self) -> Literal["channel", "tensor", "block"]:
        if self.layout == "compressed-tensors":
            return "channel"
        return "block" if self.layout == "deepseek" else "tensor"

    @model_validator(mode="before")
    @classmethod
    def _default_activations(cls, fields: Any) -> Any:
        is_modelopt = isinstance(fields, dict) and fields.get("layout") == "modelopt"
        return {"activations": "static", **fields} if is_modelopt else fields

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        fixed = self.default_granularity
        if self.layout != "compressed-tensors" and self.granularity not in (None, fixed):
            raise ConflictError(
                "granularity",
                f"layout {self.layout!r} has one scale per {fixed}; drop `granularity`",
            )
        only = {"deepseek": "dynamic", "modelopt": "static"}.get(self.layout, self.activations)
        if self.activations != only:
            raise ConflictError(
                "activations", f"layout {self.layout!r} has {only} inputs; drop `activations`"
            )
        if self.activations == "static" and self.granularity == "block":
            raise ConflictError(
                "activations", "no runtime takes blocks with static inputs; drop one of the two"
            )
        if self.input_backoff and self.activations != "static":
            raise ConflictError(
                "input_backoff",
                "`input_backoff` is for `activations: static`; set that, or drop it",
            )
        if self.kv_cache and self.layout not in ("compressed-tensors", "modelopt"):
            raise ConflictError(
                "kv_cache", f"layout {self.layout!r} has no KV-cache scales; drop `kv_cache`"
            )
        return self


class Nvfp4Target(RoundingTarget):
    """4-bit weights with an FP8 scale for every 16."""

    format: Literal["nvfp4"]
    """The format to write."""

    layout: Literal["compressed-tensors", "modelopt"] = "compressed-tensors"
    """The names and config to write. TensorRT-LLM needs `modelopt`."""

    scale_search: bool = True
    """Gives each block the best of nine scales. Without it, the bytes are ModelOpt's."""

    activations: Literal["none", "static"] = "none"
    """`static` has the runtime quantize inputs to 4 bits too, under a calibrated global scale."""

    swizzled_scales: bool = False
    """Also writes the scales in 128 x 4 tiles, in files of their own."""

    @property
    def calibrates_inputs(self) -> bool:
        return self.activations == "static"


class Mxfp4Target(RoundingTarget):
    """4-bit weights with a power of two for every 32."""

    format: Literal["mxfp4"]
    """The format to write."""


class Int4Target(RoundingTarget):
    """4-bit integer weights with a scale for each group (W4A16)."""

    format: Literal["int4"]
    """The format to write."""

    group_size: Literal[32, 64, 128] | None = None
    """Weights per scale. Default: the most that fits every layer and a 4-bit source's codes."""

    symmetric: bool | None = None
    """`false` gives each group a zero point. Default: true, unless the source's codes need them."""

    scale_search: bool = True
    """Gives each group the best of several scales. Without it, they span its range."""


class Int8Target(RoundingTarget):
    """8-bit integer weights with a scale for each channel."""

    format: Literal["int8"]
    """The format to write."""

    activations: Literal["dynamic", "none"] = "dynamic"
    """`dynamic` has the runtime quantize inputs too (W8A8), and `none` does not (W8A16)."""


class MixedTarget(RoundingTarget):
    """4 bits for the layers that bear them best, and 8 bits for the rest."""

    format: Literal["mixed"]
    """The format to write."""

    low: Literal["nvfp4", "int4"] = "nvfp4"
    """The format of the layers that get 4 bits."""

    high: Literal["fp8", "int8"] | None = None
    """The 8-bit format: `fp8` with `low: nvfp4`, and `int8` (weights only) with `low: int4`."""

    max_size: Annotated[ByteSize, Field(gt=0)] | None = None
    """The most for all weight files together: bytes, or text such as "130MB"."""

    max_kl: Annotated[float, Field(gt=0)] | None = None
    """The most mean KL in the verdict. With no limit at all, only routed experts get 4 bits."""

    keep_high: Annotated[tuple[ModulePattern, ...], Field(max_length=1024)] = ()
    """Modules that get 8 bits whatever the limit, as patterns like those of `skip`."""

    @model_validator(mode="after")
    def _check_mix(self) -> Self:
        partner = "fp8" if self.low == "nvfp4" else "int8"
        if self.high not in (None, partner):
            raise ConflictError(
                "high", f"`low: {self.low}` goes with `high: {partner}`; change one of them"
            )
        if self.max_size and self.max_kl:
            raise ConflictError("max_kl", "give one of `max_size` and `max_kl`, and drop the other")
        return self


class TorchTarget(_Target):
    """Plain floating-point weights."""

    format: Literal["torch"]
    """The format to write."""

    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """`auto` keeps each plain tensor's dtype, and decodes quantized ones to the model's."""

    container: Literal["safetensors", "pt"] = "safetensors"
    """`pt` is one file, `model.pt`, for `torch.load`."""

    packed: bool = False
    """Keep a GGUF's blocks, as `qweight` and `qweight_type`."""

    names: Literal["model", "stored"] = "model"
    """`stored` keeps a GGUF's own names and undoes no transform, whatever its family."""

    @property
    def keeps_stored_names(self) -> bool:
        return self.names == "stored"

    @model_validator(mode="after")
    def _check_container(self) -> Self:
        if self.container == "pt" and self.max_shard_size:
            raise ConflictError(
                "max_shard_size", "container 'pt' is one file; drop `max_shard_size`"
            )
        return self


class AmxTarget(QuantizingTarget):
    """Weights packed for SGLang's Intel AMX kernels."""

    format: Literal["amx"]
    """The format to write."""

    layout: Literal["sglang", "tensors"] = "sglang"
    """`sglang` is rank files for its `sharded_state` loader; `tensors` keeps any model's names."""

    tp: Annotated[int, Field(ge=1)] = 1
    """The tensor-parallel size that SGLang will run at. It must divide the heads."""

    quantize: Literal["none", "int8", "fp8"] = "none"
    """int8 per channel, or FP8 in blocks. A block FP8 source keeps its codes, unless `int8`."""

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.layout == "tensors" and self.tp != 1:
            raise ConflictError("tp", "layout 'tensors' is not split into ranks; drop `tp`")
        if self.layout == "sglang" and self.quantize_lm_head:
            raise ConflictError(
                "quantize_lm_head", "SGLang never quantizes the head; drop `quantize_lm_head`"
            )
        if self.quantize == "none" and (self.skip or self.quantize_lm_head):
            raise ConflictError(
                "quantize", "`skip` and `quantize_lm_head` say what to quantize; set `quantize`"
            )
        return self


Target = Annotated[
    Fp8Target
    | Nvfp4Target
    | Mxfp4Target
    | Int4Target
    | Int8Target
    | MixedTarget
    | TorchTarget
    | AmxTarget,
    Field(discriminator="format"),
]
