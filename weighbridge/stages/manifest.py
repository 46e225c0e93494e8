"""`weighbridge-manifest.json`: what a published checkpoint was made from, and its checksums."""

from datetime import UTC, datetime
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from weighbridge.contract.document import Document
from weighbridge.contract.job import OutputFile
from weighbridge.contract.report import Verdict
from weighbridge.contract.versions import SCHEMA_VERSION, SchemaVersion, StoredRequest

if TYPE_CHECKING:  # The API reads manifests, and loads no format.
    from weighbridge.stages.state import JobState


class PinnedFile(Document):
    name: str
    size: int
    version: str
    """An ETag, a commit, or a time of modification in nanoseconds."""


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
    versions: dict[str, str]
    verdict: Verdict | None
    source_bytes: int
    output_bytes: int
    """Of the weights, as in the report, which can be too large to fetch for these alone."""

    layout: dict[str, Any] | None
    files: list[OutputFile]
    """All but the manifest itself."""


def make_manifest(state: "JobState", verdict: Verdict | None, files: list[OutputFile]) -> Manifest:
    summary, snapshot = state.summary, state.inputs["source"]
    read = [
        PinnedFile(name=name, size=file.size, version=file.version)
        for name, file in snapshot.files.items()
        # What else lies beside a file that was named alone is nobody's business.
        if not snapshot.named or name == snapshot.named or name in state.side_files
    ]
    libraries = ["weighbridge", *(["torch", "transformers"] * (summary.level == "generation"))]
    details = state.details()
    return Manifest(
        job_id=state.job.id,
        created_at=datetime.now(UTC),
        request=state.request.model_copy(update={"webhook": None}),  # Its URL may be secret.
        source=PinnedSource(uri=snapshot.uri, format=summary.source_format, files=read),
        versions={library: version(library) for library in libraries},
        verdict=verdict,
        source_bytes=summary.source_bytes,
        output_bytes=summary.output_bytes,
        layout=None if details is None else dict(details),
        files=files,
    )
