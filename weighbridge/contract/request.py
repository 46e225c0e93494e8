"""What a user may ask for: the body of `POST /jobs`, and a job file."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from weighbridge.contract.options import ConflictError, Options
from weighbridge.contract.runtimes import RuntimeName
from weighbridge.contract.targets import MixedTarget, Rounding, RoundingTarget, Target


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


def _number_as_text(value: Any) -> Any:
    # YAML reads the label `build: 17` as a number.
    return str(value) if type(value) is int else value


Location = Annotated[str, Field(min_length=1, max_length=2048), AfterValidator(_check_location)]
LabelText = Annotated[str, Field(max_length=256), BeforeValidator(_number_as_text)]


class Gates(Options):
    """Limits at which a job fails. Those left out follow the format."""

    min_sqnr_db: float | None = None
    """The least signal-to-noise ratio of any tensor, in dB."""

    min_row_sqnr_db: float | None = None
    """The least signal-to-noise ratio of any row of a tensor, in dB."""

    max_gain_error: Annotated[float, Field(ge=0)] | None = None
    """How far a tensor may be too large or small as a whole; 0.03 is 3%."""

    max_kl_mean: Annotated[float, Field(ge=0)] | None = None
    """The most KL divergence from the reference's predictions, in nats per token."""

    max_perplexity_ratio: Annotated[float, Field(gt=0)] | None = None
    """The most that the perplexity may be, as a multiple of the reference's."""

    min_top1_agreement: Annotated[float, Field(ge=0, le=1)] | None = None
    """The least share of tokens for which both models predict the same."""

    min_cosine: Annotated[float, Field(ge=-1, le=1)] | None = _added_later()
    """The least cosine between outputs that are no tokens, such as embeddings or a tower's."""


class Validation(Options):
    """How the stored result is checked."""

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
    """Texts for both models to continue, and people to read. Default: four, unless streaming."""

    max_new_tokens: Annotated[int, Field(ge=1, le=1024)] = 24
    """How many tokens each prompt is continued by."""

    enforce: bool = True
    """Whether a failed gate keeps the result from being published."""

    gates: Gates = Gates()
    """Limits at which the job fails. Those left out follow the format."""


class Webhook(Options):
    """Where the service reports the job's end, signed as Standard Webhooks describes."""

    url: Annotated[str, Field(max_length=2048, pattern=r"^https?://[^/?#@\\\s]+(/[!-~]*)?$")]
    """The receiver, which must lie within the service's `WEIGHBRIDGE_ALLOW`."""


class Calibration(Options):
    """The text for calibrated rounding, for a mix's budget, and for static scales."""

    text_uri: Location | None = None
    """A text file, or JSON Lines of `text` or `messages`. Default: text that the source model
    writes itself; for static scales, our own."""

    tokens: Annotated[int, Field(ge=16, le=262144)] = 16384
    """The most tokens of it that are used."""


class JobRequest(Options):
    """A checkpoint to convert, check and publish, or only to check."""

    source: Location
    """`hf://org/name[@revision][/path]`, `s3://bucket/prefix` or a path: a folder or one file."""

    adapter: Location | None = _added_later()
    """A PEFT LoRA's folder. It is merged into `source` before anything else."""

    target: Target | None = None
    """The format to write, with its options. Without it, the job only validates `source`."""

    runtime: RuntimeName | None = _added_later()
    """What will load the result. Options left out are chosen for it, and a misfit is refused."""

    reference: Location | None = None
    """What quality is measured against. Default: the source, or none if there is no `target`."""

    destination: Location | None = None
    """A new or empty folder or S3 prefix. Default: the result store, under the job's id."""

    config_from: Location | None = None
    """A folder whose `config.json` and tokenizer stand in for the source's."""

    validation: Validation = Validation()
    """How the result is checked."""

    calibration: Calibration | None = None
    """The text for `rounding`, for a mix's budget, and for static scales."""

    device: Literal["auto", "cpu", "gpu"] = "auto"
    """`auto` runs models on a GPU if there is one. `gpu` also converts and checks there."""

    labels: Annotated[dict[LabelText, LabelText], Field(max_length=64)] = {}  # noqa: RUF012
    """Names and values of your own, by which jobs can be listed."""

    webhook: Webhook | None = None
    """Where the service reports the job's end."""

    @model_validator(mode="after")
    def _check_destination(self) -> Self:
        if self.destination and self.destination.startswith("hf://"):
            raise ConflictError(
                "destination", "destination: the Hub is read-only here; use s3:// or a path"
            )
        if self.target is None and self.destination:
            raise ConflictError("destination", "a job with a `destination` needs a `target`")
        if self.target is None and self.validation.level == "none":
            raise ConflictError(
                "validation.level",
                "a job with no `target` only validates, so its level cannot be `none`",
            )
        return self

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if self.config_from and self.keeps_stored_names:
            raise ConflictError(
                "config_from", "config_from: no config describes a GGUF's `stored` names; drop one"
            )
        if self.adapter and self.keeps_stored_names:
            raise ConflictError(
                "adapter", "adapter: it knows none of a GGUF's `stored` names; drop one"
            )
        return self

    @model_validator(mode="after")
    def _check_calibration(self) -> Self:
        if self.calibration and not (self.needs_calibration or self.needs_rounding):
            raise ConflictError(
                "calibration",
                "calibration: only `rounding`, the budget of `mixed`, `activations: static` and "
                "`kv_cache` use it",
            )
        return self

    @model_validator(mode="after")
    def _check_max_kl(self) -> Self:
        if self.max_kl and self.validation.level in ("weights", "none"):
            raise ConflictError(
                "validation.level",
                "validation.level: `max_kl` needs the model run; leave the level out",
            )
        return self

    # With no return type, the schema of a dumped request stays that of its fields.
    @model_serializer(mode="wrap")
    def _keep_options_left_out(self, dump: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        """A default that is written out could no longer be chosen for the runtime."""
        fields = dump(self)
        if self.runtime and self.target and fields.get("target"):
            given = self.target.model_fields_set
            fields["target"] = {k: v for k, v in fields["target"].items() if k in given}
        return fields

    @property
    def calibrates_inputs(self) -> bool:
        return bool(self.target and self.target.calibrates_inputs)

    @property
    def calibrates_kv_cache(self) -> bool:
        return bool(self.target and self.target.calibrates_kv_cache)

    @property
    def needs_calibration(self) -> bool:
        return self.calibrates_inputs or self.calibrates_kv_cache

    @property
    def rounding(self) -> Rounding:
        return self.target.rounding if isinstance(self.target, RoundingTarget) else "nearest"

    @property
    def max_kl(self) -> float | None:
        return self.target.max_kl if isinstance(self.target, MixedTarget) else None

    @property
    def has_budget(self) -> bool:
        return isinstance(self.target, MixedTarget) and bool(self.target.max_size or self.max_kl)

    @property
    def needs_rounding(self) -> bool:
        """Returns whether the job has the stage `round`."""
        return self.rounding != "nearest" or self.has_budget

    @property
    def keeps_stored_names(self) -> bool:
        return bool(self.target and self.target.keeps_stored_names)

    def locations(self) -> dict[str, str]:
        """Returns every location that the request names, by field."""
        named = {
            "source": self.source,
            "adapter": self.adapter,
            "reference": self.reference,
            "destination": self.destination,
            "config_from": self.config_from,
            "validation.text_uri": self.validation.text_uri,
            "calibration.text_uri": self.calibration.text_uri if self.calibration else None,
        }
        return {field: location for field, location in named.items() if location}
