"""These routes serve a job's published files."""

import time
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Header, Path, Query, Response
from fastapi.responses import StreamingResponse
from starlette.convertors import PathConvertor, register_url_convertor

from weighbridge.contract.document import Document
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError, StorageError
from weighbridge.contract.job import Download
from weighbridge.storage.allow import require_allowed
from weighbridge.storage.files import File
from weighbridge.storage.locations import is_local, join, open_folder
from weighbridge_service.api.access import sign_link
from weighbridge_service.api.downloads import asked_range, stream_file
from weighbridge_service.api.inputs import JobId, TheBackend
from weighbridge_service.api.problems import problem_reply, problem_responses
from weighbridge_service.backend import Backend
from weighbridge_workers.records import utc_datetime

_OCTET_STREAM = "application/octet-stream"


class _FileName(PathConvertor):
    regex = "(?s:.*)"  # A name may hold a newline.


register_url_convertor("file_name", _FileName())

router = APIRouter(tags=["outputs"])
file_router = APIRouter(tags=["outputs"])


class Downloads(Document):
    files: list[Download]
    """One for each published file."""


@router.get("/jobs/{id}/downloads", responses=problem_responses(404, 422, 503))
def list_downloads(
    id: JobId,
    backend: TheBackend,
    expires_in: Annotated[
        int, Query(ge=1, le=7 * 86_400, description="How many seconds the links last.")
    ] = 3600,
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


_FILE_ROUTE = "/jobs/{id}/files/{name:file_name}"
_CONTENT = {_OCTET_STREAM: {"schema": {"type": "string", "format": "binary"}}}
_Name = Annotated[str, Path(description="The file's `name` in the job's `output`.")]


@file_router.get(
    _FILE_ROUTE,
    response_class=StreamingResponse,
    responses={
        200: {"content": _CONTENT},
        206: {"description": "Partial Content", "content": _CONTENT},
        **problem_responses(404, 410, 416, 422, 503),
    },
)
def get_file(
    id: JobId,
    name: _Name,
    backend: TheBackend,
    range: Annotated[str, Header(description="One range of bytes, such as `bytes=1024-`.")] = "",
    if_range: Annotated[str, Header(description="The `ETag` for which `Range` holds.")] = "",
) -> Response:
    """One of the files in the job's `output`. Its `ETag` is its SHA-256 when it was published."""
    file, headers = _open_published(backend, id, name)
    part = asked_range(range, file.size) if if_range in ("", headers["ETag"]) else None
    start, stop = part or (0, file.size)
    if part and start >= stop:
        detail = f"{name!r} has {file.size} bytes, and none of them is in this range"
        reply = problem_reply(416, ErrorCode.HTTP_ERROR, detail)
        reply.headers["Content-Range"] = f"bytes */{file.size}"
        return reply
    if part:
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{file.size}"
        headers["Content-Length"] = str(stop - start)
    return StreamingResponse(stream_file(file, start, stop), 206 if part else 200, headers)


@file_router.head(
    _FILE_ROUTE, response_class=Response, responses=problem_responses(404, 410, 422, 503)
)
def head_file(id: JobId, name: _Name, backend: TheBackend) -> Response:
    """The file's headers, such as its size and its `ETag`, without its bytes."""
    return Response(headers=_open_published(backend, id, name)[1])


def _open_published(backend: Backend, id: str, name: str) -> tuple[File, dict[str, str]]:
    """Returns the file, and the headers of a reply that holds all of it."""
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
    return file, {
        "Accept-Ranges": "bytes",
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name.rpartition('/')[2])}",
        "Content-Length": str(file.size),
        "Content-Type": _OCTET_STREAM,
        "ETag": f'"{published.sha256}"',
        "X-Content-Type-Options": "nosniff",
    }
