"""The manifest says what a published checkpoint was made from, and holds its checksums."""

from datetime import datetime
from typing import Any

from pydantic import Field, ValidationError

from weighbridge.contract.document import Document
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.file_names import MANIFEST_NAME
from weighbridge.contract.job import OutputFile
from weighbridge.contract.report import Verdict
from weighbridge.contract.versions import SCHEMA_VERSION, SchemaVersion, StoredRequest
from weighbridge.storage.snapshot import Snapshot

_MAX_BYTES = 100_000_000


class PinnedFile(Document):
    name: str
    size: int
    version: str
    """The version is an ETag, a commit, or a time of modification in nanoseconds."""


class PinnedSource(Document):
    uri: str
    format: str
    files: list[PinnedFile]


class Manifest(Document):
    schema_version: SchemaVersion = SCHEMA_VERSION
    job_id: str
    created_at: datetime
    request: StoredRequest
    source: PinnedSource
    adapter: PinnedSource | None = Field(None, exclude_if=lambda value: value is None)
    versions: dict[str, str]
    verdict: Verdict | None
    source_bytes: int
    output_bytes: int
    """Both sizes count only weights. They repeat the report's, which can be too large to fetch."""

    layout: dict[str, Any] | None
    files: list[OutputFile]
    """These are all files but the manifest itself."""


def require_unmerged(source: Snapshot, adapter: Snapshot) -> None:
    """Refuses a source whose manifest pins this very adapter."""
    if (file := source.files.get(MANIFEST_NAME)) is None or file.size > _MAX_BYTES:
        return
    try:
        pinned = Manifest.model_validate_json(file.read_all()).adapter
    except ValidationError:
        return
    if pinned is None:
        return
    present = {(name, file.size, file.version) for name, file in adapter.files.items()}
    if pinned.uri == adapter.uri and {(f.name, f.size, f.version) for f in pinned.files} <= present:
        raise CheckpointError(
            ErrorCode.WRONG_BASE_MODEL,
            f"adapter: {adapter.uri} is merged into {source.uri} already; leave `adapter` out. For "
            "a merged `reference`, convert the base and the adapter to `torch`",
        )
