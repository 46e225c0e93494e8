"""These routes serve an ended job's report and its published files."""

import time
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.convertors import PathConvertor, register_url_convertor

from weighbridge.contract.document import Document
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError, StorageError
from weighbridge.contract.job import Download
from weighbridge.contract.report import Report
from weighbridge.storage.allow import require_allowed
from weighbridge.storage.locations import is_local, join, open_folder
from weighbridge_service.api.access import sign_link
from weighbridge_service.api.downloads import stream_file
from weighbridge_service.api.inputs import TheBackend
from weighbridge_service.api.problems import problem_responses
from weighbridge_service.api.subprocesses import respond_from_subprocess
from weighbridge_service.stored_reports import read_report, report_file
from weighbridge_workers.records import utc_datetime
from weighbridge_workers.transitions import JobStateError

_OCTET_STREAM = "application/octet-stream"
MAX_INLINE_REPORT_BYTES = 1 << 20
"""A larger report is read in a subprocess."""


class _FileName(PathConvertor):
    regex = "(?s:.*)"  # A name may hold a newline.


register_url_convertor("file_name", _FileName())

router = APIRouter(tags=["outputs"])
file_router = APIRouter(tags=["outputs"])


class Downloads(Document):
    files: list[Download]


@router.get(
    "/jobs/{id}/report", response_model=Report, responses=problem_responses(404, 409, 410, 422, 503)
)
async def get_report(id: str, call: Request, backend: TheBackend) -> Response:
    """What weighing found. Jobs that succeeded or were rejected have a report."""
    job = await run_in_threadpool(backend.job, id)
    if job.finished_at is None:
        raise JobStateError(
            ErrorCode.JOB_NOT_ENDED, f"the job is {job.status}; it has no report yet"
        )
    if job.status not in ("succeeded", "rejected"):
        raise JobStateError(
            ErrorCode.NO_REPORT, f"the job ended as {job.status}, so it has no report"
        )
    context = await run_in_threadpool(backend.ledger.context, id)
    file = await run_in_threadpool(report_file, context)
    if file.size > MAX_INLINE_REPORT_BYTES:
        return await respond_from_subprocess(call, "report", context)
    return Response(await run_in_threadpool(read_report, file), media_type="application/json")


@router.get("/jobs/{id}/downloads", responses=problem_responses(404, 422, 503))
def list_downloads(
    id: str,
    backend: TheBackend,
    expires_in: Annotated[int, Query(ge=1, le=7 * 86_400, description="Seconds.")] = 3600,
) -> Downloads:
    """A link to each published file, presigned by S3 where the file is there."""
    output, settings = backend.job(id).output, backend.settings
    if output is None:
        raise RequestError(ErrorCode.NOT_PUBLISHED, "the job has published no files")
    require_allowed("destination", output.uri, backend.admission.allow)
    names, expires = [file.name for file in output.files], int(time.time()) + expires_in

    def local_url(name: str) -> str:
        link = f"?link={sign_link(settings, id, name, expires)}" if settings.has_tokens else ""
        return f"{settings.path_prefix}/jobs/{id}/files/{quote(name)}{link}"

    if is_local(output.uri) or settings.proxies_downloads:
        urls = [local_url(name) for name in names]
    else:
        # A service with no S3 does without boto3.
        from weighbridge.storage.s3_links import sign_links

        urls, expires = sign_links(output.uri, names, expires_in, settings.s3_public_url)
    return Downloads(
        files=[
            Download(**file.model_dump(), url=url, expires_at=utc_datetime(expires))
            for file, url in zip(output.files, urls, strict=True)
        ]
    )


@file_router.get(
    "/jobs/{id}/files/{name:file_name}",
    response_class=StreamingResponse,
    responses={
        200: {"content": {_OCTET_STREAM: {"schema": {"type": "string", "format": "binary"}}}},
        **problem_responses(404, 410, 422, 503),
    },
)
def get_file(id: str, name: str, backend: TheBackend) -> Response:
    """One of the files in the job's `output`. Its `ETag` is its SHA-256 when it was published."""
    output = backend.job(id).output
    published = next((file for file in output.files if file.name == name), None) if output else None
    if output is None or published is None:
        raise RequestError(ErrorCode.NOT_PUBLISHED, f"the job has published no file {name!r}")
    # Whoever can write to the destination could since have put a link in the file's place.
    require_allowed("file", join(output.uri, name), backend.admission.allow)
    file = open_folder(output.uri).file(name)
    if file is None or file.size != published.size:
        raise StorageError(
            ErrorCode.FILE_GONE, f"{name!r} has been removed or changed in {output.uri}"
        )
    headers = {
        "Content-Length": str(file.size),
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name.rpartition('/')[2])}",
        "ETag": f'"{published.sha256}"',
        "X-Content-Type-Options": "nosniff",
    }
    return StreamingResponse(stream_file(file), media_type=_OCTET_STREAM, headers=headers)
