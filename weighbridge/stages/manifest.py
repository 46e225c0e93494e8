"""The manifest says what a published checkpoint was made from, and holds its checksums."""

from datetime import datetime
from typing import Any

from pydantic import Field

from weighbridge.contract.document import Document
from weighbridge.contract.job import OutputFile
from weighbridge.contract.report import Verdict
from weighbridge.contract.versions import SCHEMA_VERSION, SchemaVersion, StoredRequest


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
