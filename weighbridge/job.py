"""A job as users see it, and the dry run that comes before one."""

from datetime import datetime
from typing import Literal

from weighbridge.report import Document, Finding, Verdict
from weighbridge.request import JobRequest

Status = Literal["queued", "running", "succeeded", "rejected", "failed", "cancelled"]


class Progress(Document):
    stage: str
    done_bytes: int
    total_bytes: int
    """The work of all stages together, in source bytes. Zero until the job is planned."""


class OutputFile(Document):
    name: str
    size: int
    sha256: str


class Output(Document):
    uri: str
    files: list[OutputFile]


class Failure(Document):
    code: str
    message: str


class Job(Document):
    schema_version: int = 1
    id: str
    status: Status
    verdict: Verdict | None = None
    request: JobRequest
    progress: Progress
    output: Output | None = None
    """What was published. Only a job that succeeded has it."""

    error: Failure | None = None
    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None


class TensorFate(Document):
    name: str
    shape: tuple[int, ...]
    action: str
    """Such as `quantize`, `copy` or `cast`."""

    reason: str


class PlannedFile(Document):
    name: str
    size: int


class Plan(Document):
    source: str
    """The source, pinned where its storage has versions."""

    source_format: str
    source_bytes: int
    output_bytes: int
    quantized_share: float
    """The share of the source's bytes that lies in tensors that will be quantized."""

    tensor_parallel_sizes: list[int] | None
    """Those at which vLLM can split the quantized layers. Null where that is not known."""

    files: list[PlannedFile]
    """The weight files."""

    side_files: list[str]
    tensors: list[TensorFate]
    findings: list[Finding]
