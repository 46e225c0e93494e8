"""What an ended job left: its report and its published files."""

import time
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse

from weighbridge.errors import RequestError, StorageError
from weighbridge.job import Download
from weighbridge.report import Document, Report
from weighbridge.stages.protocol import REPORT_NAME
from weighbridge.storage.allow import require_allowed
from weighbridge.storage.locations import is_local, join, open_folder
from weighbridge_service.api.access import sign_link
from weighbridge_service.api.inputs import TheBackend
from weighbridge_service.api.problems import documented
from weighbridge_workers.records import moment
from weighbridge_workers.transitions import JobStateError

_BYTES = "application/octet-stream"

router = APIRouter(tags=["outputs"])
file_router = APIRouter(tags=["outputs"])


class Downloads(Document):
    files: list[Download]


@router.get(
    "/jobs/{id}/report", response_model=Report, responses=documented(404, 409, 410, 422, 503)
)
def get_report(id: str, backend: TheBackend) -> Response:
    """What weighing found. Jobs that succeeded or were rejected have a report."""
    job = backend.job(id)
    if job.finished_at is None:
        raise JobStateError("job_not_ended", f"the job is {job.status}; it has no report yet")
    if job.status not in ("succeeded", "rejected"):
        raise JobStateError("no_report", f"the job ended as {job.status}, so it has no report")
    file = open_folder(backend.ledger.context(id).workspace).file(REPORT_NAME)
    if file is None:
        raise StorageError("file_gone", "the report has been removed from the store")
    # An earlier release's report gains the fields that have been added since.
    report = Report.model_validate_json(file.read_all())
    return Response(report.model_dump_json(), media_type="application/json")


@router.get("/jobs/{id}/downloads", responses=documented(404, 422, 503))
def list_downloads(
    id: str,
    backend: TheBackend,
    expires_in: Annotated[int, Query(ge=1, le=7 * 86_400, description="Seconds.")] = 3600,
) -> Downloads:
    """A link to each published file, presigned by S3 where the file is there."""
    output, settings = backend.job(id).output, backend.settings
    if output is None:
        raise RequestError("not_published", "the job has published no files")
    require_allowed("destination", output.uri, backend.admission.allow)
    names, expires = [file.name for file in output.files], int(time.time()) + expires_in

    def local_url(name: str) -> str:
        link = f"?link={sign_link(settings, id, name, expires)}" if settings.has_tokens else ""
        return f"/jobs/{id}/files/{quote(name)}{link}"

    if is_local(output.uri):
        urls = [local_url(name) for name in names]
    else:
        from weighbridge.storage.s3_links import sign_links

        urls, expires = sign_links(output.uri, names, expires_in, settings.s3_public_url)
    return Downloads(
        files=[
            Download(**file.model_dump(), url=url, expires_at=moment(expires))
            for file, url in zip(output.files, urls, strict=True)
        ]
    )


@file_router.get(
    "/jobs/{id}/files/{name:path}",
    response_class=StreamingResponse,
    responses={
        200: {"content": {_BYTES: {"schema": {"type": "string", "format": "binary"}}}},
        **documented(404, 410, 422, 503),
    },
)
def get_file(id: str, name: str, backend: TheBackend) -> Response:
    """One of the files in the job's `output`. Its `ETag` is its SHA-256 when it was published."""
    output = backend.job(id).output
    published = next((file for file in output.files if file.name == name), None) if output else None
    if output is None or published is None:
        raise RequestError("not_published", f"the job has published no file {name!r}")
    # Whoever can write to the destination could since have put a link in the file's place.
    require_allowed("file", join(output.uri, name), backend.admission.allow)
    file = open_folder(output.uri).file(name)
    if file is None or file.size != published.size:
        raise StorageError("file_gone", f"{name!r} has been removed or changed in {output.uri}")
    headers = {
        "Content-Length": str(file.size),
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name.rpartition('/')[2])}",
        "ETag": f'"{published.sha256}"',
        "X-Content-Type-Options": "nosniff",
    }
    chunks = (bytes(chunk) for chunk in file.chunks())
    return StreamingResponse(chunks, media_type=_BYTES, headers=headers)
