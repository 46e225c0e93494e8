"""What a user may ask for: the body of `POST /jobs`, and a job file."""

import difflib
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)

from weighbridge.described import Described

FROM_NEWER_VERSION = object()
"""As the `context` of a validation, drops unknown fields: the request is only to be shown."""

KEEP_UNKNOWN_FIELDS = object()
"""As the `context` of a validation, keeps unknown fields: the request may be stored again."""


class _Options(Described):
    # The validator below refuses unknown fields, unless a context says otherwise.
    model_config = ConfigDict(
        extra="allow",
        json_schema_extra={"additionalProperties": False},
        frozen=True,
        allow_inf_nan=False,
    )

    @model_validator(mode="before")
    @classmethod
    def _suggest_known_names(cls, fields: Any, info: ValidationInfo) -> Any:
        if info.context is KEEP_UNKNOWN_FIELDS:
            return fields
        if isinstance(fields, dict) and info.context is FROM_NEWER_VERSION:
            return {name: value for name, value in fields.items() if name in cls.model_fields}
        for name in fields if isinstance(fields, dict) else ():
            if name not in cls.model_fields:
                nearest = difflib.get_close_matches(str(name), cls.model_fields, n=1)
                cure = (
                    f"did you mean {nearest[0]!r}?"
                    if nearest
                    else f"the fields are {', '.join(cls.model_fields)}"
                )
                raise ValueError(f"unknown field {name!r}; {cure}")
        return fields


def _added_later() -> Any:
    """Returns a field that is left out of documents while unset, so older releases read them."""
    return Field(None, exclude_if=lambda value: value is None)


def _check_location(location: str) -> str:
    if re.search(r"[\x00-\x1f]", location):
        raise ValueError("a location may not hold control characters")
    scheme, separator, _ = location.partition("://")
    if separator and scheme not in ("hf", "s3"):
        raise ValueError(f"{scheme}:// is not supported; use hf://org/name, s3://bucket or a path")
    return location


def _check_pattern(pattern: str) -> str:
    if pattern.startswith("re:"):
        try:
            re.compile(pattern.removeprefix("re:"))
        except (re.error, OverflowError) as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    return pattern


def _number_as_text(value: Any) -> Any:
    # YAML reads the label `build: 17` as a number.
    return str(value) if type(value) is int else value


Location = Annotated[str, Field(min_length=1, max_length=2048), AfterValidator(_check_location)]
ModulePattern = Annotated[str, Field(min_length=1, max_length=512), AfterValidator(_check_pattern)]
LabelText = Annotated[str, Field(max_length=256), BeforeValidator(_number_as_text)]


class _Target(_Options):
    max_shard_size: Annotated[ByteSize, Field(gt=0)] | None = None
    """Bytes, or text such as "2GB". Default: 1 GB, or more to stay within 500 shards."""


class QuantizingTarget(_Target):
    skip: Annotated[tuple[ModulePattern, ...], Field(max_length=1024)] = ()
    """Modules to leave unquantized: globs, or regular expressions after `re:`."""

    quantize_lm_head: bool | None = None
    """Default: false, except in the `scale-weight` layout."""


class Fp8Target(QuantizingTarget):
    """FP8 E4M3 weights with their scales."""

    format: Literal["fp8"]
    layout: Literal["compressed-tensors", "scale-weight", "deepseek", "modelopt"] = (
        "compressed-tensors"
    )
    granularity: Literal["channel", "tensor", "block"] | None = None
    """What one scale covers; a block is 128 x 128. The default follows the layout."""

    activations: Literal["dynamic", "static", "none"] = "dynamic"
    """How the runtime quantizes inputs. `static` is calibrated, and the default in `modelopt`."""

    hardware: Literal["any", "gaudi2", "gaudi3"] = "any"
    """`gaudi2` has no code above 240."""

    weight_backoff: Annotated[float, Field(ge=1 / 64, le=1)] | None = None
    """The share of the FP8 range that weights use. Default: 1; 0.5 for Gaudi and `scale-weight`."""

    input_backoff: Annotated[float, Field(ge=1 / 64, le=1)] | None = None
    """The same for static inputs. Default: 1; 0.25 for Gaudi and `scale-weight`."""

    power_of_two_scales: bool = False
    """Rounds each scale up to a power of two (`ue8m0`)."""

    kv_cache: bool = False
    """Also calibrates scales for an FP8 KV cache."""

    @property
    def default_granularity(self) -> str:
        return {"compressed-tensors": "channel", "deepseek": "block"}.get(self.layout, "tensor")

    @model_validator(mode="before")
    @classmethod
    def _default_activations(cls, fields: Any) -> Any:
        is_modelopt = isinstance(fields, dict) and fields.get("layout") == "modelopt"
        return {"activations": "static", **fields} if is_modelopt else fields

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        fixed = self.default_granularity
        if self.layout != "compressed-tensors" and self.granularity not in (None, fixed):
            raise ValueError(
                f"layout {self.layout!r} has one scale per {fixed}; drop `granularity`"
            )
        only = {"deepseek": "dynamic", "modelopt": "static"}.get(self.layout, self.activations)
        if self.activations != only:
            raise ValueError(f"layout {self.layout!r} has {only} inputs; drop `activations`")
        if self.activations == "static" and self.granularity == "block":
            raise ValueError("no runtime takes blocks with static inputs; drop one of the two")
        if self.input_backoff and self.activations != "static":
            raise ValueError("`input_backoff` is for `activations: static`; set that, or drop it")
        if self.kv_cache and self.layout not in ("compressed-tensors", "modelopt"):
            raise ValueError(f"layout {self.layout!r} has no KV-cache scales; drop `kv_cache`")
        return self


class Nvfp4Target(QuantizingTarget):
    """4-bit weights with an FP8 scale for every 16."""

    format: Literal["nvfp4"]
    layout: Literal["compressed-tensors", "modelopt"] = "compressed-tensors"
    scale_search: bool = True
    """Gives each block the best of nine scales. Without it, the bytes are ModelOpt's."""

    activations: Literal["none", "static"] = "none"
    """`static` has the runtime quantize inputs to 4 bits too, under a calibrated global scale."""

    swizzled_scales: bool = False
    """Also writes the scales in 128 x 4 tiles, in files of their own."""


class Mxfp4Target(QuantizingTarget):
    """4-bit weights with a power of two for every 32."""

    format: Literal["mxfp4"]


class TorchTarget(_Target):
    """Plain floating-point weights."""

    format: Literal["torch"]
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """`auto` keeps each plain tensor's dtype, and decodes quantized ones to the model's."""

    container: Literal["safetensors", "pt"] = "safetensors"
    """`pt` is one file, `model.pt`, for `torch.load`."""

    packed: bool = False
    """Keep a GGUF's blocks, as `qweight` and `qweight_type`."""

    names: Literal["model", "stored"] = "model"
    """`stored` keeps a GGUF's own names and undoes no transform, whatever its family."""

    @model_validator(mode="after")
    def _check_container(self) -> Self:
        if self.container == "pt" and self.max_shard_size:
            raise ValueError("container 'pt' is one file; drop `max_shard_size`")
        return self


class AmxTarget(QuantizingTarget):
    """Weights packed for SGLang's Intel AMX kernels."""

    format: Literal["amx"]
    layout: Literal["sglang", "tensors"] = "sglang"
    """`sglang` is rank files for its `sharded_state` loader; `tensors` keeps any model's names."""

    tp: Annotated[int, Field(ge=1)] = 1
    """The tensor-parallel size that SGLang will run at. It must divide the heads."""

    quantize: Literal["none", "int8", "fp8"] = "none"
    """int8 per channel, or FP8 in blocks. A block FP8 source keeps its codes, unless `int8`."""

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.layout == "tensors" and self.tp != 1:
            raise ValueError("layout 'tensors' is not split into ranks; drop `tp`")
        if self.layout == "sglang" and self.quantize_lm_head:
            raise ValueError("SGLang never quantizes the head; drop `quantize_lm_head`")
        if self.quantize == "none" and (self.skip or self.quantize_lm_head):
            raise ValueError("`skip` and `quantize_lm_head` say what to quantize; set `quantize`")
        return self


Target = Annotated[
    Fp8Target | Nvfp4Target | Mxfp4Target | TorchTarget | AmxTarget, Field(discriminator="format")
]


class Gates(_Options):
    """Limits at which a job fails. Those left out follow the format."""

    min_sqnr_db: float | None = None
    min_row_sqnr_db: float | None = None
    max_gain_error: Annotated[float, Field(ge=0)] | None = None
    max_kl_mean: Annotated[float, Field(ge=0)] | None = None
    max_perplexity_ratio: Annotated[float, Field(gt=0)] | None = None
    min_top1_agreement: Annotated[float, Field(ge=0, le=1)] | None = None
    min_cosine: Annotated[float, Field(ge=-1, le=1)] | None = _added_later()
    """For a model that predicts no tokens, and for what a model makes of an image or a sound."""


class Validation(_Options):
    """How the stored result is weighed."""

    level: Literal["auto", "generation", "weights", "none"] = "auto"
    """`auto` is `generation` where the model can run, else `weights`."""

    text_uri: Location | None = None
    """A text file, or JSON Lines of `text` or `messages`, to score in place of our own text."""

    tokens: Annotated[int, Field(ge=16, le=65536)] = 2048
    """How many tokens of the text are scored."""

    prompts: (
        Annotated[
            tuple[Annotated[str, Field(min_length=1, max_length=8192)], ...], Field(max_length=64)
        ]
        | None
    ) = None
    """For both models to continue, and people to read. Default: four, unless streaming."""

    max_new_tokens: Annotated[int, Field(ge=1, le=1024)] = 24
    enforce: bool = True
    """Whether a failed gate keeps the result from being published."""

    gates: Gates = Gates()


class Webhook(_Options):
    """Where the service reports the job's end, signed as Standard Webhooks describes."""

    url: Annotated[str, Field(max_length=2048, pattern=r"^https?://[^/?#@\\\s]+(/[!-~]*)?$")]


class Calibration(_Options):
    """The text from which static scales are measured."""

    text_uri: Location | None = None
    """A text file, or JSON Lines of `text` or `messages`. Default: our own text."""

    tokens: Annotated[int, Field(ge=16, le=262144)] = 16384
    """The most tokens of it that are used."""


class JobRequest(_Options):
    """A checkpoint to convert, weigh and publish, or only to weigh."""

    source: Location
    """`hf://org/name[@revision][/path]`, `s3://bucket/prefix` or a path: a folder or one file."""

    target: Target | None = None
    """Without it, the job only validates `source`, and writes nothing."""

    reference: Location | None = None
    """What quality is measured against. Default: the source, or none if there is no `target`."""

    destination: Location | None = None
    """A new or empty folder or S3 prefix. Default: the result store, under the job's id."""

    config_from: Location | None = None
    """A folder whose `config.json` and tokenizer stand in for the source's."""

    validation: Validation = Validation()
    calibration: Calibration | None = None
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """`auto` runs models on a GPU if there is one. `gpu` also converts and weighs there."""

    labels: Annotated[dict[LabelText, LabelText], Field(max_length=64)] = {}  # noqa: RUF012
    webhook: Webhook | None = None

    @model_validator(mode="after")
    def _check_destination(self) -> Self:
        if self.destination and self.destination.startswith("hf://"):
            raise ValueError("destination: the Hub is read-only here; use s3:// or a path")
        if self.target is None and self.destination:
            raise ValueError("a job with a `destination` needs a `target`")
        if self.target is None and self.validation.level == "none":
            raise ValueError("a job with no `target` only validates, so its level cannot be `none`")
        return self

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if self.config_from and self.keeps_stored_names:
            raise ValueError("config_from: no config describes a GGUF's `stored` names; drop one")
        return self

    @model_validator(mode="after")
    def _check_calibration(self) -> Self:
        if self.calibration and not self.needs_calibration:
            raise ValueError("calibration: only `activations: static` and `kv_cache` use it")
        return self

    @property
    def calibrates_inputs(self) -> bool:
        return getattr(self.target, "activations", None) == "static"

    @property
    def calibrates_kv_cache(self) -> bool:
        return isinstance(self.target, Fp8Target) and self.target.kv_cache

    @property
    def needs_calibration(self) -> bool:
        return self.calibrates_inputs or self.calibrates_kv_cache

    @property
    def keeps_stored_names(self) -> bool:
        return isinstance(self.target, TorchTarget) and self.target.names == "stored"

    def locations(self) -> dict[str, str]:
        """Every location that the request names, by field."""
        named = {
            "source": self.source,
            "reference": self.reference,
            "destination": self.destination,
            "config_from": self.config_from,
            "validation.text_uri": self.validation.text_uri,
            "calibration.text_uri": self.calibration.text_uri if self.calibration else None,
        }
        return {field: location for field, location in named.items() if location}
