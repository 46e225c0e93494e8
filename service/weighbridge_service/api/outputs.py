"""What an ended job left: its report and its published files."""

from urllib.parse import quote

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from weighbridge.errors import RequestError, StorageError
from weighbridge.report import Report
from weighbridge.stages.protocol import REPORT_NAME
from weighbridge.storage.allow import require_allowed
from weighbridge.storage.locations import join, open_folder
from weighbridge_service.api.inputs import TheBackend
from weighbridge_service.api.problems import documented
from weighbridge_workers.transitions import JobStateError

_BYTES = "application/octet-stream"

router = APIRouter(tags=["outputs"])


@router.get(
    "/jobs/{id}/report", response_model=Report, responses=documented(404, 409, 410, 422, 503)
)
def get_report(id: str, backend: TheBackend) -> Response:
    """What weighing found. Jobs that succeeded or were rejected have a report."""
    job = backend.ledger.job(id)
    if job.finished_at is None:
        raise JobStateError("job_not_ended", f"the job is {job.status}; it has no report yet")
    if job.status not in ("succeeded", "rejected"):
        raise JobStateError("no_report", f"the job ended as {job.status}, so it has no report")
    file = open_folder(backend.ledger.context(id).workspace).file(REPORT_NAME)
    if file is None:
        raise StorageError("file_gone", "the report has been removed from the store")
    return Response(file.read_all(), media_type="application/json")


@router.get(
    "/jobs/{id}/files/{name:path}",
    response_class=StreamingResponse,
    responses={
        200: {"content": {_BYTES: {"schema": {"type": "string", "format": "binary"}}}},
        **documented(403, 404, 410, 422, 503),
    },
)
def get_file(id: str, name: str, backend: TheBackend) -> Response:
    """One of the files in the job's `output`. Its `ETag` is its SHA-256 when it was published."""
    output = backend.ledger.job(id).output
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
