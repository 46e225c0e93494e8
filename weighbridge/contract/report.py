"""What weighing found: the body of `GET /jobs/{id}/report` and of `weighbridge-report.json`."""

from typing import Literal

from weighbridge.contract.document import Document
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import WeighbridgeError
from weighbridge.contract.findings import Finding
from weighbridge.contract.runtimes import Runtime
from weighbridge.contract.targets import Rounding
from weighbridge.contract.versions import SCHEMA_VERSION, SchemaVersion

Verdict = Literal["pass", "warn", "fail"]
CheckName = Literal["structure", "weights", "config", "tokenizer", "side_files", "loading", "model"]


class Check(Document):
    name: CheckName
    status: Literal["pass", "warn", "fail", "not_run"]
    reason: str
    """What a check that passed covered, what any other found, or why it was not run."""


class TensorQuality(Document):
    name: str
    shape: tuple[int, ...]
    encoding: str
    exact: bool
    """Whether the stored values equal the reference's. The SQNRs are then null."""

    sqnr_db: float | None = None
    row_sqnr_db: float | None = None
    """The SQNR of the worst row."""

    gain: float | None = None


class GateResult(Document):
    name: str
    """The gate's name in `validation.gates`."""

    verdict: Verdict
    value: float | None
    warn_at: float | None
    fail_at: float | None
    tensor: str | None = None
    """For a gate on tensors, the one that did worst."""


class Sample(Document):
    prompt: str
    reference: str | None
    candidate: str
    first_divergence: int | None
    """The index of the first generated token that differs; null if none does."""


class LayerDrift(Document):
    layer: int
    relative_error: float | None
    """|candidate - reference| / |reference| of the layer's output, as a mean over some tokens."""


class Generation(Document):
    """With no reference, only `tokens`, `candidate_perplexity` and `samples` have values."""

    tokens: int
    streamed: bool
    """Whether the weights were read as they were needed, for want of memory."""

    kl_mean: float | None = None
    """Mean KL(reference || candidate) per token, in nats."""

    kl_standard_error: float | None = None
    kl_percentiles: dict[str, float | None] = {}  # noqa: RUF012 - pydantic copies defaults
    """`p50`, `p90`, `p99` and `max`."""

    reference_perplexity: float | None = None
    candidate_perplexity: float | None
    perplexity_ratio: float | None = None
    perplexity_ratio_standard_error: float | None = None
    top1_agreement: float | None = None
    top1_standard_error: float | None = None
    drift: list[LayerDrift]
    samples: list[Sample]


class Outputs(Document):
    """The figures of a model that predicts no tokens. With no reference, the cosines are null."""

    kind: str
    """What was compared: `embedding`, `logits`, `hidden_states` or `denoising`."""

    inputs: int
    """How many texts, images, sounds or timesteps the model was run on."""

    cosine_mean: float | None = None
    cosine_min: float | None = None
    """The cosine between the two models' outputs, for the input on which they agree least."""


class RoundedLayer(Document):
    name: str
    tokens: int
    """How many calibration tokens reached the layer. With none, its weights alone decided."""

    output_error: float | None
    """The error that its rounding adds to its output on those tokens, relative to that output."""


class CalibrationRecord(Document):
    rounding: Rounding
    tokens: int
    sampled: bool
    """Whether the source model wrote the text itself."""

    sha256: str
    """The hash of the windows of token ids, as JSON without spaces."""

    layers: list[RoundedLayer]
    """Empty where the text only measured sensitivity."""


class CurvePoint(Document):
    output_bytes: int
    kl_mean: float


class MixedGroup(Document):
    name: str
    """A layer, the layers that runtimes fuse into one, or all routed experts of a block."""

    high: bool
    extra_bytes: int
    """What 8 bits cost more than 4."""

    kl_saved: float | None
    """An estimate of what 8 bits save. Null where there was no budget."""


class Mix(Document):
    low: str
    high: str
    groups: list[MixedGroup]
    curve: list[CurvePoint]
    """Estimates from all low to all high, scaled to meet the verdict's KL if there is one."""

    trials: list[CurvePoint]
    """The mixes that were measured on the way to `max_kl`, in order."""


class Report(Document):
    schema_version: SchemaVersion = SCHEMA_VERSION
    verdict: Verdict | None
    """Null at level `none`."""

    level: Literal["generation", "weights", "none"]
    """The level that ran. `generation` means that the model was run, whatever its kind."""

    scope: str = ""
    """What the verdict covers and what it does not, made from `checks`."""

    checks: list[Check] = []  # noqa: RUF012 - pydantic copies defaults
    """Empty in a report that is older than this field."""

    source_bytes: int
    output_bytes: int | None
    """Null for a job that only validates."""

    findings: list[Finding]
    """The gravest first."""

    gates: list[GateResult]
    worst_tensors: list[str]
    """The names of those with the lowest SQNR."""

    tensors: list[TensorQuality]
    generation: Generation | None
    """The figures of a model that predicts tokens, if it was run."""

    outputs: Outputs | None = None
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


class RejectedError(WeighbridgeError):
    """The job ran, and its result failed a gate, so nothing was published."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(ErrorCode.VALIDATION_FAILED, message)
        self.args = (message, report)
        self.report = report
