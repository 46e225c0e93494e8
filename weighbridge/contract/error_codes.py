"""The closed list of error codes. The manual's table is made from it."""

from enum import StrEnum, auto


class ErrorCode(StrEnum):
    """An error has one of these codes, and a message that names the cause and the cure.

    A released code keeps its spelling, so programs can match on it.
    """

    INVALID_REQUEST = auto()
    """A field, a flag or an argument is wrong. For example, a file's name is not UTF-8, a job file
    is over 1 MiB with its YAML aliases spelt out, or a `skip` pattern matches nothing, matches only
    some of the layers that runtimes fuse, or takes too long."""
    INVALID_SETTING = auto()
    """An environment variable, or a flag of the service or a worker, has a wrong value."""
    NOT_ALLOWED = auto()
    """A location, a link in it or a webhook lies outside `WEIGHBRIDGE_ALLOW`, or among the
    service's own files; or a write would go through a link. The API answers 403."""
    NEWER_FORMAT = auto()
    """A later release wrote the document, in a form that this release cannot read."""
    VERSION_MISMATCH = auto()
    """The workers run different releases, or the request sets a field that a worker's release does
    not know. Run one release on all workers."""
    UNKNOWN_FORMAT = auto()
    """The source holds no weights in a format that can be read."""
    AMBIGUOUS_SOURCE = auto()
    """The source holds more than one set of weights. Name the file that you mean."""
    ADAPTER = auto()
    """The source is a LoRA adapter, not a model. Give it as `adapter`, and its base as `source`."""
    INVALID_ADAPTER = auto()
    """`adapter` is no PEFT LoRA, is incomplete, or is a variant that cannot be merged."""
    WRONG_BASE_MODEL = auto()
    """`adapter` has a tensor that fits nothing in `source`, lacks one for a layer of it, or has
    been merged into it already."""
    MISSING_SHARD = auto()
    """One of the checkpoint's weight files is absent or has been renamed, as after an incomplete
    download."""
    MISSING_TENSOR = auto()
    """A tensor that the index, the config, the model's family or a torch module calls for is not
    there, or the source holds no tensors at all."""
    UNUSED_TENSOR = auto()
    """A stored tensor has no place in a GGUF's family of models, or in the torch module that is
    being loaded."""
    WRONG_SHAPE = auto()
    """A tensor's shape is not the one that the config, or a GGUF's metadata, calls for."""
    TRUNCATED_FILE = auto()
    """A file is shorter than its header says. Download it again."""
    LFS_POINTER = auto()
    """A file is a Git LFS pointer, not the file itself. Run `git lfs pull`."""
    INVALID_HEADER = auto()
    """A weight file's header cannot be parsed, is over 100 MB or another limit, or contradicts
    itself, as with tensors that overlap or share a name."""
    INVALID_INDEX = auto()
    """The index of the shards is stale or malformed, or names a file outside its folder; or two
    shards hold the same tensor and no index says which counts."""
    INVALID_JSON = auto()
    """A checkpoint's JSON file does not parse or has the wrong form, or the body of a call does not
    parse. For a body, the API answers 400."""
    INVALID_METADATA = auto()
    """A GGUF's metadata lacks a value, or has a wrong one."""
    WRONG_BYTE_ORDER = auto()
    """A sample of a GGUF's values is not in the byte order that its header declares, as after
    llama.cpp's `--bigendian` with BF16 or Q8_0."""
    UNSUPPORTED_VERSION = auto()
    """A GGUF's version is neither 2 nor 3."""
    MISSING_CONFIG = auto()
    """The target needs a `config.json`, and the source has none, or is a GGUF from which none can
    be rebuilt. Set `config_from`."""
    INVALID_CONFIG = auto()
    """A size in `config.json` that the `amx` target needs is missing or wrong."""
    CONFIG_MISMATCH = auto()
    """The model cannot be calibrated, as its config calls for far more layers, experts or buffer
    space than its tensors could need."""
    UNLOADABLE = auto()
    """The model cannot be calibrated, as its class cannot be built."""
    INVALID_TOKENIZER = auto()
    """The tokenizer's files cannot be read."""
    MISSING_SIDE_FILE = auto()
    """A file that an embedding model's `modules.json` calls for is not there."""
    INCONSISTENT_CHECKPOINT = auto()
    """The stored tensors contradict each other or the config: codes lack their scales, scales lack
    their codes, or `quantization_config` does not fit them."""
    UNSUPPORTED_QUANTIZATION = auto()
    """The source is quantized by a method, or saved in a form, that cannot be read. Start from the
    unquantized weights."""
    UNSUPPORTED_FAMILY = auto()
    """The target cannot take this family of models; or a GGUF has an unknown architecture, is an
    adapter, or holds rotated weights."""
    UNSUPPORTED_DTYPE = auto()
    """A tensor has a type that cannot be read, such as an unknown ggml type, or big-endian IQ1, IQ2
    or IQ3."""
    UNSUPPORTED_SHAPE = auto()
    """The model fits the `amx` target's layout `sglang` at no tensor-parallel size. Use the layout
    `tensors`."""
    UNALIGNED_SHAPE = auto()
    """A layer's columns are no multiple of the target's block or group size. Add the layer to
    `target.skip`, or choose another format."""
    NOTHING_TO_QUANTIZE = auto()
    """The source has no linear layer left to quantize. Check `target.skip`."""
    NOTHING_TO_PACK = auto()
    """The source has no linear layer whose shape AMX can take."""
    ALREADY_PACKED = auto()
    """The source or the module is packed for AMX already."""
    NON_FINITE_WEIGHT = auto()
    """A weight of the source is NaN or Inf."""
    NON_FINITE_ACTIVATION = auto()
    """A layer's input held NaN or Inf during calibration, so the source is broken at or before that
    layer."""
    OVERFLOW = auto()
    """A value is too large for the target's dtype. Use a wider one."""
    LIMIT_EXCEEDED = auto()
    """A `config.json` is over 16 MB or 64 levels deep, a JSON file is over 100 MB or 3 million
    values, a row is over 2²⁴ elements, or the result would have over 2,000 shards."""
    TOO_MANY_TENSORS = auto()
    """The checkpoint has over a million tensors."""
    CANNOT_GENERATE = auto()
    """`validation.level` is `generation`, and the model cannot be run. Use `weights` or `auto`."""
    UNFIT_FOR_RUNTIME = auto()
    """The request's `runtime` would not load the result. The message gives the nearest target that
    it would."""
    CANNOT_CALIBRATE = auto()
    """The target needs static scales, calibrated rounding or a budget, and the model, or one kind
    of layer in it, cannot be run for that."""
    BUDGET_TOO_SMALL = auto()
    """No mix keeps within `max_size` or `max_kl`. The message gives the nearest limit that one
    does."""
    RUN_FAILED = auto()
    """The machine or Weighbridge failed while the model ran. This says nothing of the model, so
    retry the job."""
    NO_GPU = auto()
    """The request says `device: gpu`, or a worker is to serve the `gpu` queue, and the machine
    lacks an NVIDIA GPU, torch's CUDA build or `weighbridge[gpu]`."""
    OUT_OF_GPU_MEMORY = auto()
    """The GPU is too full even for the smallest batch. Free it, or set `device` to `cpu`."""
    VALIDATION_FAILED = auto()
    """The job was rejected, as a check failed. The message is the report's first failure."""
    NOT_FOUND = auto()
    """There is no such path, bucket, repository, revision or route, or the repository is private.
    For a route, the API answers 404."""
    ACCESS_DENIED = auto()
    """A disk, S3 or the Hub refused access: the credentials are missing or lack a right, the
    repository is gated, or the file system is read-only."""
    DESTINATION_NOT_EMPTY = auto()
    """The destination, or a download's folder, holds other files, or the destination lies inside a
    published result. Nothing is overwritten, so choose an empty folder."""
    DESTINATION_BUSY = auto()
    """Another job is writing to the destination, or to a folder above it."""
    FILE_CHANGED = auto()
    """A file changed while the job was reading it, or the job's own output was deleted or replaced.
    Submit the job again."""
    NO_SPACE = auto()
    """A disk or the store is full, or a quota is used up."""
    STORAGE_ERROR = auto()
    """A disk, S3 or the Hub refused for a reason that has no code of its own, or the job's stored
    plan is damaged."""
    STORAGE_UNAVAILABLE = auto()
    """S3 or the network failed for longer than an outage is waited out, or the store dropped an
    unfinished upload."""
    HUB_UNAVAILABLE = auto()
    """The Hub did not answer, or its quota was used up, for longer than an outage is waited out."""
    UNIT_CRASHED = auto()
    """The process that did the work died. If it got SIGKILL, memory has usually run out."""
    UNIT_STALLED = auto()
    """A unit of the job reported no progress for `WEIGHBRIDGE_STALL_SECONDS`. If it is only slow,
    raise that setting."""
    WORKER_LOST = auto()
    """The worker that held a unit of the job stopped answering."""
    OUT_OF_MEMORY = auto()
    """A worker ran out of memory, or a plan or a report needs more than the API can spare."""
    LEDGER_LOST = auto()
    """The ledger, which is the service's database of jobs, has lost the job's progress. Retry the
    job."""
    ENDED_BEFORE = auto()
    """A unit found that its job has already ended, which the ledger had forgotten. The service then
    restores the job's ending."""
    INTERNAL_ERROR = auto()
    """Weighbridge has a bug, and the log has the traceback. The API answers 500."""
    UNAUTHORIZED = auto()
    """The token is missing, malformed or unknown. The API answers 401."""
    READ_ONLY_TOKEN = auto()
    """The token may only read, and the call is not a `GET`. The API answers 403."""
    CROSS_ORIGIN = auto()
    """The service has no tokens, and the call comes from another site's page. The API answers
    403."""
    UNKNOWN_HOST = auto()
    """The service has no tokens, and was called by a host name that is not its own. Set
    `WEIGHBRIDGE_PUBLIC_URL`. The API answers 403."""
    INVALID_LINK = auto()
    """A download link has expired or is wrong. The API answers 403."""
    JOB_NOT_FOUND = auto()
    """There is no job with this id. The API answers 404."""
    NO_REPORT = auto()
    """The job failed or was cancelled, so it has no report; or a result's folder has none that can
    be read. The API answers 404."""
    NOT_PUBLISHED = auto()
    """The job has published no files, or none of this name. The API answers 404."""
    JOB_NOT_ENDED = auto()
    """The job has not ended, so it has no report yet and cannot be retried. The API answers 409."""
    JOB_SUCCEEDED = auto()
    """The job succeeded, so there is nothing to retry. The API answers 409."""
    JOB_PUBLISHING = auto()
    """The job is being published, so it is too late to cancel it. The API answers 409."""
    JOB_ENDED = auto()
    """The job has ended, so it is too late to cancel it. The API answers 409."""
    FILE_GONE = auto()
    """A published file or a report has since been removed, or its size has changed. The API answers
    410."""
    IDEMPOTENCY_KEY_REUSED = auto()
    """The `Idempotency-Key` was first sent with another request. The API answers 422."""
    METHOD_NOT_ALLOWED = auto()
    """The route does not take this HTTP method. The API answers 405."""
    BODY_TOO_LARGE = auto()
    """The body of the call is over 1 MiB. The API answers 413."""
    UNSUPPORTED_MEDIA_TYPE = auto()
    """The body was not sent as `application/json`. The API answers 415."""
    HTTP_ERROR = auto()
    """The call was refused for a reason that only its HTTP status gives."""
    TOO_MANY_JOBS = auto()
    """The service already has `WEIGHBRIDGE_MAX_JOBS` jobs that have not ended. The API answers
    429."""
    TOO_MANY_PLANS = auto()
    """The API process already has as many plans under way as it takes. The API answers 429."""
    LEDGER_UNAVAILABLE = auto()
    """The ledger does not answer, or has just lost writes. The API answers 503."""
    NOT_READY = auto()
    """The ledger or the result store does not take writes, or the API process is shutting down. The
    API answers 503."""
    SERVICE_UNREACHABLE = auto()
    """The client cannot reach the service, or a proxy in front of it says to try later."""
    UNEXPECTED_REPLY = auto()
    """The client got an answer that it does not understand. Check the address, and that the
    versions match."""
    DAMAGED_IN_STORAGE = auto()
    """A downloaded file does not have the SHA-256 with which it was published."""
    CANNOT_WRITE = auto()
    """A download cannot be written to its folder."""
    REPORT_NOT_SAVED = auto()
    """A report cannot be written to its file."""
    NOT_WRITABLE = auto()
    """The service cannot write to its data folder."""
    DATA_FOLDER_LOCKED = auto()
    """Another `weighbridge serve` is using the data folder. Stop it, or change `--data-dir`."""
    CANNOT_LISTEN = auto()
    """The service cannot listen on its address. Choose another `--host` or `--port`."""
    TOKENS_REQUIRED = auto()
    """Other machines could reach the service, and it has no tokens. Set `WEIGHBRIDGE_API_TOKENS`,
    or pass `--allow-anonymous` if something else guards the port."""
