"""A job as users see it, and the dry run that comes before one."""

from datetime import datetime
from enum import StrEnum, auto
from typing import Literal

from weighbridge.contract.document import Document
from weighbridge.contract.findings import Finding
from weighbridge.contract.report import Verdict
from weighbridge.contract.request import JobRequest
from weighbridge.contract.runtimes import Runtime
from weighbridge.contract.versions import SCHEMA_VERSION, SchemaVersion

Status = Literal["queued", "running", "succeeded", "rejected", "failed", "cancelled"]


class StageName(StrEnum):
    """A job runs the stages that it needs in this order.

    A stage consists of units, which are pieces of work that one worker does at a time.
    """

    PLAN = auto()
    """One unit pins the inputs to their present versions, refuses what cannot be done, claims the
    destination, and stores the plan."""
    CALIBRATE = auto()
    """One unit runs the source model and measures its activations, if the target needs static
    scales. For a large model, other units first run its blocks, a few at a time."""
    ROUND = auto()
    """Units run one after another, if the target has a calibrated `rounding` or a budget. They
    sample the text, measure the layers' sensitivity, round a few blocks each, and try the mix."""
    CONVERT = auto()
    """One unit for each weight file converts and uploads it. It leaves the upload incomplete, so
    that a second attempt at the same file can do no harm."""
    STORE = auto()
    """One unit completes the accepted uploads, writes lost ones again, reads the headers back, and
    divides the tensors among the units of `check`."""
    CHECK = auto()
    """Each unit compares its share of the tensors with the reference's, and verifies their hashes
    from the same reads. The first also checks the checkpoint as a whole."""
    GENERATE = auto()
    """One unit loads and runs the model and its reference, if the level of validation is
    `generation`. For large models, other units first run their blocks, a few at a time, and those
    of the reference start as soon as the job is planned."""
    PUBLISH = auto()
    """One unit confirms that the checked files are unchanged, gives the verdict, and writes the
    small files, with `config.json` last."""
    ABANDON = auto()
    """One unit cleans up and frees the destination. It runs only for a job that failed or was
    cancelled, in place of the stages that were left."""


class Action(StrEnum):
    """A plan says which of these a job does to each tensor of the source."""

    QUANTIZE = auto()
    """The tensor is rounded to the target's number format."""
    COPY = auto()
    """The tensor is written as it is."""
    CAST = auto()
    """The tensor is written in another floating-point dtype."""
    DECODE = auto()
    """The tensor is quantized in the source, and is written as floats."""
    PACK = auto()
    """The tensor's values or codes are stored in the target's own arrangement, and are not
    quantized again."""
    DROP = auto()
    """The tensor is not written, as the runtime computes it."""


class Progress(Document):
    stage: str
    """The stage that the job has reached."""

    done_bytes: int
    """How much of `total_bytes` is done."""

    total_bytes: int
    """The work of all stages together, in source bytes. Zero until the job is planned."""


class OutputFile(Document):
    name: str
    """The file's path in the result."""

    size: int
    """Its size in bytes."""

    sha256: str
    """Its SHA-256, in hexadecimal."""


class Output(Document):
    uri: str
    """The folder or S3 prefix that holds the result."""

    files: list[OutputFile]
    """Every published file."""


class Failure(Document):
    code: str
    """Stable, for programs."""

    message: str
    """The cause and the cure, for people."""


class Waiting(Document):
    code: Literal["no_worker", "free_worker", "next_attempt"]
    """No worker serves the queue, its workers are busy, or a unit waits out a fault."""

    queue: str
    """The queue in which the job waits."""

    message: str
    """The cause, for people."""


class Job(Document):
    schema_version: SchemaVersion = SCHEMA_VERSION
    """The version of this document's format."""

    id: str
    """The job's name in every route."""

    status: Status
    """Only `succeeded` publishes. `rejected` means that the job ran, and a check failed."""

    verdict: Verdict | None = None
    """Null until the checks have ended, and at level `none`."""

    request: JobRequest
    """What was asked, with absolute paths."""

    retry_of: str | None = None
    """The `id` of the job that this one tries again."""

    progress: Progress
    """How far the job has come."""

    waiting_for: Waiting | None = None
    """Why no worker is on the job just now, or why some of its units rest."""

    output: Output | None = None
    """What was published. Only a job with a target that succeeded has it."""

    error: Failure | None = None
    """Why the job failed or was rejected."""

    created_at: datetime
    """When the job was accepted."""

    started_at: datetime | None = None
    """When a worker first took it."""

    finished_at: datetime | None = None
    """When it ended. Null until then."""


EventType = Literal[
    "submitted",
    "unit_started",
    "unit_finished",
    "unit_reused",
    "unit_failed",
    "unit_stopped",
    "cancel_requested",
    "ended",
    "webhook_delivered",
    "webhook_failed",
]


class Event(Document):
    number: int
    """Counts from 1 within the job."""

    at: datetime
    """When it happened."""

    type: EventType
    """What happened, for programs."""

    message: str
    """What happened, for people."""

    stage: str | None = None
    """The unit's stage, if the event is about a unit."""

    unit: int | None = None
    """Counts from 0 within the stage."""

    attempt: int | None = None
    """Counts the attempts at the unit, from 1."""

    worker: str | None = None
    """The `id` of the worker that had the unit."""

    code: str | None = None
    """Of the error, if there was one."""


class Download(OutputFile):
    url: str
    """Needs no token. It is a path on the service's host, unless it leads to S3."""

    expires_at: datetime
    """When the link stops working."""


class RunningUnit(Document):
    job_id: str
    """The `id` of the unit's job."""

    stage: str
    """The unit's stage."""

    unit: int
    """Counts from 0 within the stage."""

    started_at: datetime
    """When the worker took the unit."""


class Worker(Document):
    id: str
    """The worker's name."""

    queues: list[str]
    """The queues that it serves."""

    slots: int
    """How many units it runs at once."""

    version: str
    """Its release of Weighbridge."""

    seen_at: datetime
    """When it last reported that it is alive."""

    running: list[RunningUnit] = []  # noqa: RUF012 - pydantic copies defaults
    """The units that it holds."""


class Queue(Document):
    name: str
    """`cpu` or `gpu`."""

    waiting: int
    """Units that could start now, over all jobs."""

    running: int
    """Units that a worker holds."""

    slots: int
    """Of the live workers that serve it."""


class Fleet(Document):
    workers: list[Worker]
    """The live workers."""

    queues: list[Queue]
    """The queues, with the work that waits in each."""


class TensorFate(Document):
    name: str
    """The tensor's name in the source."""

    shape: tuple[int, ...]
    """Its size along each axis."""

    action: str
    """One of `quantize`, `copy`, `cast`, `decode`, `pack` and `drop`."""

    reason: str
    """Why it gets this action."""


class PlannedFile(Document):
    name: str
    """The file's path in the result."""

    size: int
    """Its size in bytes."""


class Plan(Document):
    source: str
    """The source, pinned where its storage has versions."""

    source_format: str
    """How the source's weights are stored."""

    source_bytes: int
    """The size of the source's weights."""

    output_bytes: int | None
    """Null for a job that only validates."""

    quantized_share: float
    """The share of the source's bytes that lies in tensors that will be quantized."""

    tensor_parallel_sizes: list[int] | None
    """Those at which vLLM can split the quantized layers. Null where that is not known."""

    files: list[PlannedFile]
    """The weight files."""

    side_files: list[str]
    """The source's other files that will be copied, such as its tokenizer."""

    tensors: list[TensorFate]
    """What the job will do to each tensor."""

    findings: list[Finding]
    """What is known to be amiss, or worth knowing, before the job runs."""

    runtimes: list[Runtime] = []  # noqa: RUF012 - pydantic copies defaults
    """Whether each runtime will load the result, and how."""

    rounding_seconds: int | None = None
    """A rough time for calibrated rounding and a mix's budget, on one core. Null without them."""
