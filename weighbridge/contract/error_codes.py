"""The closed list of error codes. The manual's table is made from it."""

from enum import StrEnum, auto


class ErrorCode(StrEnum):
    """Every error has one of these codes. A released code keeps its spelling."""

    INVALID_REQUEST = auto()
    """A field, a parameter, a job file or a `skip` pattern is wrong."""
    INVALID_SETTING = auto()
    """An environment variable or a flag has a wrong value."""
    NOT_ALLOWED = auto()
    """A location or webhook is outside the allowed places, or among the service's own files."""
    NEWER_FORMAT = auto()
    """A later release wrote the document."""
    VERSION_MISMATCH = auto()
    """The workers' releases differ, or the request sets a field that one does not know."""
    UNKNOWN_FORMAT = auto()
    """The source holds no weights in a format that can be read."""
    AMBIGUOUS_SOURCE = auto()
    """The source holds more than one set of weights."""
    ADAPTER = auto()
    """The source is a LoRA adapter, not a model."""
    MISSING_SHARD = auto()
    """A weight file that the index or another part names is not there."""
    MISSING_TENSOR = auto()
    """A tensor that the index, the config or the module calls for is not there."""
    UNUSED_TENSOR = auto()
    """The model has no place for a stored tensor."""
    WRONG_SHAPE = auto()
    """A tensor's shape is not the one that the config calls for."""
    TRUNCATED_FILE = auto()
    """A file is shorter than its header says."""
    LFS_POINTER = auto()
    """A file is a Git LFS pointer, not the file itself."""
    INVALID_HEADER = auto()
    """A weight file's header contradicts itself."""
    INVALID_INDEX = auto()
    """An index is stale or malformed, or names a file outside its folder."""
    INVALID_JSON = auto()
    """A checkpoint's JSON file, or the body of a call, does not parse or has the wrong form."""
    INVALID_METADATA = auto()
    """A GGUF's metadata lacks a value, or has a wrong one."""
    WRONG_BYTE_ORDER = auto()
    """A GGUF's tensors are not in the byte order that it declares."""
    UNSUPPORTED_VERSION = auto()
    """A GGUF's version is neither 2 nor 3."""
    MISSING_CONFIG = auto()
    """The target needs `config.json` or `config_from`."""
    INVALID_CONFIG = auto()
    """A size in `config.json` is wrong."""
    CONFIG_MISMATCH = auto()
    """The model cannot be calibrated, as its config calls for sizes that are not stored."""
    UNLOADABLE = auto()
    """The model cannot be calibrated, as its class cannot be built."""
    INVALID_TOKENIZER = auto()
    """The tokenizer's files cannot be read."""
    MISSING_SIDE_FILE = auto()
    """A file that an embedder's `modules.json` calls for is not there."""
    INCONSISTENT_CHECKPOINT = auto()
    """Codes, scales and `quantization_config` contradict each other."""
    UNSUPPORTED_QUANTIZATION = auto()
    """The source is quantized by a method that cannot be read."""
    UNSUPPORTED_FAMILY = auto()
    """The target, or the GGUF reader, cannot take this family of models."""
    UNSUPPORTED_DTYPE = auto()
    """A tensor has a type that cannot be read."""
    UNSUPPORTED_SHAPE = auto()
    """The model fits no `tp`."""
    UNALIGNED_SHAPE = auto()
    """A layer's columns do not fill the target's blocks or groups."""
    NOTHING_TO_QUANTIZE = auto()
    """No linear layer is left to quantize."""
    NOTHING_TO_PACK = auto()
    """No layer qualifies for AMX."""
    ALREADY_PACKED = auto()
    """The source or the module is packed for AMX already."""
    NON_FINITE_WEIGHT = auto()
    """A weight of the source is NaN or Inf."""
    NON_FINITE_ACTIVATION = auto()
    """Calibration met NaN or Inf."""
    OVERFLOW = auto()
    """A value is too large for the target's dtype."""
    LIMIT_EXCEEDED = auto()
    """A `config.json` is over 16 MB or 64 levels deep, a header or another JSON file is over
    100 MB or 3 million values, a row is over 2²⁴ elements, or there would be over 2,000 shards."""
    TOO_MANY_TENSORS = auto()
    """The checkpoint has over a million tensors."""
    CANNOT_GENERATE = auto()
    """The level is `generation`, and the model cannot be run."""
    CANNOT_CALIBRATE = auto()
    """The target needs calibration, and the model cannot be run."""
    RUN_FAILED = auto()
    """The machine or Weighbridge failed while the model ran. It is no verdict; retry the job."""
    NO_GPU = auto()
    """`device: gpu` lacks a GPU or `weighbridge[gpu]`."""
    OUT_OF_GPU_MEMORY = auto()
    """The GPU is too full even for the smallest batch."""
    VALIDATION_FAILED = auto()
    """The job was rejected. The message is the report's first failure."""
    NOT_FOUND = auto()
    """There is no such path, bucket, repository, revision or route."""
    ACCESS_DENIED = auto()
    """The repository is gated, or the credentials are missing or refused."""
    DESTINATION_NOT_EMPTY = auto()
    """The destination holds other files, or lies inside a published result."""
    DESTINATION_BUSY = auto()
    """Another job is writing to the destination, or to a folder above it."""
    FILE_CHANGED = auto()
    """A file changed while the job was reading it."""
    NO_SPACE = auto()
    """The disk or the store is full."""
    STORAGE_ERROR = auto()
    """A disk, S3 or the Hub refused for any other reason."""
    STORAGE_UNAVAILABLE = auto()
    """S3 did not answer, or failed for the time being."""
    HUB_UNAVAILABLE = auto()
    """The Hub did not answer, or its quota is used up."""
    UNIT_CRASHED = auto()
    """The process that did the work died. SIGKILL usually means that memory ran out."""
    UNIT_STALLED = auto()
    """The unit reported no progress for `WEIGHBRIDGE_STALL_SECONDS`."""
    WORKER_LOST = auto()
    """The worker stopped renewing its lease."""
    OUT_OF_MEMORY = auto()
    """An allocation failed, or a plan needs more memory than the API can spare."""
    LEDGER_LOST = auto()
    """The ledger has lost the job's progress. Retry the job."""
    ENDED_BEFORE = auto()
    """A unit found that its job has already ended, which the ledger had lost."""
    INTERNAL_ERROR = auto()
    """Weighbridge has a bug. The log has the traceback."""
    UNAUTHORIZED = auto()
    """The token is missing or unknown."""
    READ_ONLY_TOKEN = auto()
    """The token may only `GET`."""
    CROSS_ORIGIN = auto()
    """The service has no tokens, and the call comes from another site's page."""
    UNKNOWN_HOST = auto()
    """The service has no tokens, and was called by a name that is not its own."""
    INVALID_LINK = auto()
    """A download link has expired or is wrong."""
    JOB_NOT_FOUND = auto()
    """There is no such job."""
    NO_REPORT = auto()
    """The job failed or was cancelled, so it has no report."""
    NOT_PUBLISHED = auto()
    """The job published no such file."""
    JOB_NOT_ENDED = auto()
    """It is too early for the report, or to retry."""
    JOB_SUCCEEDED = auto()
    """There is nothing to retry."""
    JOB_PUBLISHING = auto()
    """It is too late to cancel, as the job is being published."""
    JOB_ENDED = auto()
    """It is too late to cancel, as the job has ended."""
    FILE_GONE = auto()
    """A published file has since been removed, or its size has changed."""
    IDEMPOTENCY_KEY_REUSED = auto()
    """The key was first sent with another request."""
    METHOD_NOT_ALLOWED = auto()
    """The route does not take this method."""
    BODY_TOO_LARGE = auto()
    """The body of the call is over the limit."""
    UNSUPPORTED_MEDIA_TYPE = auto()
    """The body was not sent as `application/json`."""
    HTTP_ERROR = auto()
    """The call was refused for a reason that only its status gives."""
    TOO_MANY_JOBS = auto()
    """The service has `WEIGHBRIDGE_MAX_JOBS` jobs that have not ended."""
    TOO_MANY_PLANS = auto()
    """Too many plans are waiting."""
    LEDGER_UNAVAILABLE = auto()
    """The ledger does not answer, or has just lost writes."""
    NOT_READY = auto()
    """The ledger or the result store does not take writes."""
    SERVICE_UNREACHABLE = auto()
    """The client cannot reach the service."""
    UNEXPECTED_REPLY = auto()
    """The client got an answer that is not the service's."""
    DAMAGED_IN_STORAGE = auto()
    """A downloaded file does not have its published SHA-256."""
    CANNOT_WRITE = auto()
    """A download cannot be written to its folder."""
    REPORT_NOT_SAVED = auto()
    """A report cannot be written to its file."""
    NOT_WRITABLE = auto()
    """The data folder cannot be written."""
    DATA_FOLDER_LOCKED = auto()
    """Another service is using the data folder."""
    CANNOT_LISTEN = auto()
    """The service cannot listen on its address."""
    TOKENS_REQUIRED = auto()
    """Other machines could reach the service, and it has no tokens."""
