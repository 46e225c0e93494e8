"""What the checks found: the body of `GET /jobs/{id}/report` and of `weighbridge-report.json`."""

from typing import Literal

from weighbridge.contract.document import Document
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import WeighbridgeError
from weighbridge.contract.findings import Finding
from weighbridge.contract.runtimes import Runtime
from weighbridge.contract.targets import Rounding
from weighbridge.contract.versions import SCHEMA_VERSION, SchemaVersion, StoredRequest

Verdict = Literal["pass", "warn", "fail"]
CheckName = Literal["structure", "weights", "config", "tokenizer", "side_files", "loading", "model"]


class Check(Document):
    name: CheckName
    """What was checked."""

    status: Literal["pass", "warn", "fail", "not_run"]
    """`not_run` means that the verdict says nothing of it."""

    reason: str
    """What a check that passed covered, what any other found, or why it was not run."""


class TensorQuality(Document):
    name: str
    """The tensor's name."""

    shape: tuple[int, ...]
    """Its size along each axis."""

    encoding: str
    """The number format in which it is stored."""

    exact: bool
    """Whether the stored values equal the reference's. The SQNRs are then null."""

    sqnr_db: float | None = None
    """The ratio of the reference's energy to that of the error, in dB."""

    row_sqnr_db: float | None = None
    """The SQNR of the worst row."""

    gain: float | None = None
    """How large the tensor is as a whole beside the reference's. It should be 1."""


class GateResult(Document):
    name: str
    """The gate's name in `validation.gates`."""

    verdict: Verdict
    """What this gate alone says."""

    value: float | None
    """The measured figure. Null where it is not finite, as for exact weights."""

    warn_at: float | None
    """The limit past which it warns, if it has one."""

    fail_at: float | None
    """The limit past which it fails, if it has one."""

    tensor: str | None = None
    """For a gate on tensors, the one that did worst."""


class Sample(Document):
    prompt: str
    """The text that both models continued."""

    reference: str | None
    """The reference's continuation. Null without a reference."""

    candidate: str
    """The checked model's continuation."""

    first_divergence: int | None
    """The index of the first generated token that differs; null if none does."""


class LayerDrift(Document):
    layer: int
    """Counts the model's blocks, from 0."""

    relative_error: float | None
    """|candidate - reference| / |reference| of the layer's output, as a mean over some tokens."""


class Generation(Document):
    """With no reference, only `tokens`, `candidate_perplexity` and `samples` have values."""

    tokens: int
    """How many tokens were scored."""

    streamed: bool
    """Whether the weights were read as they were needed, for want of memory."""

    kl_mean: float | None = None
    """Mean KL(reference || candidate) per token, in nats."""

    kl_standard_error: float | None = None
    """The standard error of `kl_mean`."""

    kl_percentiles: dict[str, float | None] = {}  # noqa: RUF012 - pydantic copies defaults
    """`p50`, `p90`, `p99` and `max`."""

    reference_perplexity: float | None = None
    """The reference's perplexity on the text."""

    candidate_perplexity: float | None
    """The checked model's perplexity on the text."""

    perplexity_ratio: float | None = None
    """The checked model's perplexity over the reference's."""

    perplexity_ratio_standard_error: float | None = None
    """The standard error of `perplexity_ratio`."""

    top1_agreement: float | None = None
    """The share of tokens for which both models predict the same."""

    top1_standard_error: float | None = None
    """The standard error of `top1_agreement`."""

    drift: list[LayerDrift]
    """How far each layer's output is from the reference's."""

    samples: list[Sample]
    """Both models' greedy continuations of the prompts. No gate rests on them."""


class Outputs(Document):
    """The figures of a model that predicts no tokens. With no reference, the cosines are null."""

    kind: str
    """What was compared: `embedding`, `logits`, `hidden_states` or `denoising`."""

    inputs: int
    """How many texts, images, sounds or timesteps the model was run on."""

    cosine_mean: float | None = None
    """The cosine between the two models' outputs, as a mean over the inputs."""

    cosine_min: float | None = None
    """The cosine between the two models' outputs, for the input on which they agree least."""


class RoundedLayer(Document):
    name: str
    """The name of the layer's weight."""

    tokens: int
    """How many calibration tokens reached the layer. With none, its weights alone decided."""

    output_error: float | None
    """The error that its rounding adds to its output on those tokens, relative to that output."""


class CalibrationRecord(Document):
    rounding: Rounding
    """How the codes and scales were chosen."""

    tokens: int
    """How many tokens of the text were used."""

    sampled: bool
    """Whether the source model wrote the text itself."""

    sha256: str
    """The hash of the windows of token ids, as JSON without spaces."""

    layers: list[RoundedLayer]
    """Empty where the text only measured sensitivity."""


class CurvePoint(Document):
    output_bytes: int
    """The size of the mix's weight files."""

    kl_mean: float
    """Its mean KL, in nats per token."""


class MixedGroup(Document):
    name: str
    """A layer, the layers that runtimes fuse into one, or all routed experts of a block."""

    high: bool
    """Whether the group has 8 bits."""

    extra_bytes: int
    """What 8 bits cost more than 4."""

    kl_saved: float | None
    """An estimate of what 8 bits save. Null where there was no budget."""


class Mix(Document):
    low: str
    """The format of the layers that have 4 bits."""

    high: str
    """The format of the layers that have 8 bits."""

    groups: list[MixedGroup]
    """The groups of layers, each of which has one format."""

    curve: list[CurvePoint]
    """Estimates from all low to all high, scaled to meet the verdict's KL if there is one."""

    trials: list[CurvePoint]
    """The mixes that were measured on the way to `max_kl`, in order."""


class Report(Document):
    schema_version: SchemaVersion = SCHEMA_VERSION
    """The version of this document's format."""

    verdict: Verdict | None
    """Null at level `none`."""

    level: Literal["generation", "weights", "none"]
    """The level that ran. `generation` means that the model was run, whatever its kind."""

    scope: str = ""
    """What the verdict covers and what it does not, made from `checks`."""

    checks: list[Check] = []  # noqa: RUF012 - pydantic copies defaults
    """Empty in a report that is older than this field."""

    source_bytes: int
    """The size of the source's weights."""

    output_bytes: int | None
    """Null for a job that only validates."""

    findings: list[Finding]
    """The gravest first."""

    gates: list[GateResult]
    """Each figure that was held to a limit."""

    worst_tensors: list[str]
    """The names of those with the lowest SQNR."""

    tensors: list[TensorQuality]
    """Each tensor that was compared with the reference's."""

    generation: Generation | None
    """The figures of a model that predicts tokens, if it was run."""

    outputs: Outputs | None = None
    """The figures of a model that predicts no tokens, if it was run."""

    runtimes: list[Runtime] = []  # noqa: RUF012
    """Whether each runtime loads the result, and how. Empty in a report older than this field."""

    with_rounded_inputs: Generation | None = None
    """The figures on GPUs where the request's `runtime` rounds inputs of its own accord."""

    without_adapter: Generation | None = None
    """The base model's figures against the merged model, to set beside those in `generation`."""

    calibration: CalibrationRecord | None = None
    """What calibrated rounding or a mix's budget ran on, and each layer's error."""

    mix: Mix | None = None
    """Which layers of a `mixed` target got 8 bits, and what other sizes would give."""

    request: StoredRequest | None = None
    """The request as it ran, without its labels and webhook. Null in an older report."""


class RejectedError(WeighbridgeError):
    """The job ran, and its result failed a gate, so nothing was published."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(ErrorCode.VALIDATION_FAILED, message)
        self.args = (message, report)
        self.report = report


def with_error(value: float | None, error: float | None, form: str, error_form: str = "") -> str:
    """Returns a figure and its standard error as text, which is empty if there is no figure."""
    spread = f" ± {error:{error_form or form}}" if error else ""
    return "" if value is None else f"{value:{form}}{spread}"
