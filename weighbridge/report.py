"""What weighing found: the body of `GET /jobs/{id}/report` and of `weighbridge-report.json`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Verdict = Literal["pass", "warn", "fail"]


class Document(BaseModel):
    """Stored and served as strict JSON: a figure that is not finite becomes null."""

    model_config = ConfigDict(
        frozen=True,
        ser_json_inf_nan="null",
        use_attribute_docstrings=True,
        json_schema_serialization_defaults_required=True,
    )


class Finding(Document):
    severity: Literal["info", "warn", "fail"]
    code: str
    tensor: str | None = None
    message: str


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
    reference: str
    candidate: str
    first_divergence: int | None
    """The index of the first generated token that differs; null if none does."""


class Generation(Document):
    tokens: int
    kl_mean: float | None
    """Mean KL(reference || candidate) per token, in nats."""

    reference_perplexity: float | None
    candidate_perplexity: float | None
    perplexity_ratio: float | None
    top1_agreement: float
    samples: list[Sample]


class Report(Document):
    schema_version: int = 1
    verdict: Verdict | None
    """Null at level `none`."""

    level: Literal["generation", "weights", "none"]
    """The level that ran."""

    source_bytes: int
    output_bytes: int
    findings: list[Finding]
    """The gravest first."""

    gates: list[GateResult]
    tensors: list[TensorQuality]
    generation: Generation | None
