"""Every error leaves as an RFC 9457 problem document with a stable `code`."""

import math
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from weighbridge.contract.document import Document
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import FieldFault, TransientError, WeighbridgeError
from weighbridge_workers.stores.protocol import UnknownJobError
from weighbridge_workers.transitions import JobStateError

MEDIA_TYPE = "application/problem+json"

_STATUS_OF_CODE: dict[str, int] = {
    ErrorCode.UNAUTHORIZED: 401,
    ErrorCode.NOT_ALLOWED: 403,
    ErrorCode.READ_ONLY_TOKEN: 403,
    ErrorCode.CROSS_ORIGIN: 403,
    ErrorCode.UNKNOWN_HOST: 403,
    ErrorCode.INVALID_LINK: 403,
    ErrorCode.JOB_NOT_FOUND: 404,
    ErrorCode.NO_REPORT: 404,
    ErrorCode.NOT_PUBLISHED: 404,
    ErrorCode.FILE_GONE: 410,
    ErrorCode.UNSUPPORTED_MEDIA_TYPE: 415,
    ErrorCode.TOO_MANY_JOBS: 429,
    ErrorCode.TOO_MANY_PLANS: 429,
    ErrorCode.NOT_READY: 503,
}
_HEADERS_OF_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "10"},
    503: {"Retry-After": "2"},
}
_CODE_OF_STATUS = {
    400: ErrorCode.INVALID_JSON,
    404: ErrorCode.NOT_FOUND,
    405: ErrorCode.METHOD_NOT_ALLOWED,
    413: ErrorCode.BODY_TOO_LARGE,
}


class FieldProblem(Document):
    field: str
    """The field's path in the request, such as `target.skip.0`, or a parameter's name."""

    message: str
    """What is wrong with it, and the cure."""


class Problem(Document):
    type: str = "about:blank"
    """Always `about:blank`. Match on `code`."""

    title: str
    """The name of the HTTP status."""

    status: int
    """The HTTP status."""

    detail: str
    """The cause and the cure, for people."""

    code: str
    """Stable, for programs."""

    errors: list[FieldProblem] = Field([], exclude_if=lambda errors: not errors)
    """The fields to change. It is left out where no field is at fault."""


def problem_responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Returns the `responses` of a route that may answer with problems of these statuses."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    # Python 3.13 renamed these, and the OpenAPI document must not depend on that.
    phrases = {413: "Content Too Large", 416: "Range Not Satisfiable", 422: "Unprocessable Content"}
    return {
        status: {"description": phrases.get(status, HTTPStatus(status).phrase), "content": content}
        for status in statuses
    }


def answer_errors_with_problems(app: FastAPI) -> None:
    @app.exception_handler(WeighbridgeError)
    async def known_cause(_: Request, error: WeighbridgeError) -> Response:
        asked = error.retry_after if isinstance(error, TransientError) else None
        headers = {"Retry-After": str(math.ceil(asked))} if asked else None
        return _reply(_status_of(error), error.code, error.message, headers, error.faults)

    @app.exception_handler(UnknownJobError)
    async def lost_midway(_: Request, error: UnknownJobError) -> Response:
        # `Backend.job` has found it in this very call, and will restore it in the next.
        return problem_reply(
            503, ErrorCode.LEDGER_UNAVAILABLE, "the ledger has just lost the job; try again"
        )

    @app.exception_handler(ClientDisconnect)
    async def hung_up(_: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=400)  # Nobody receives it.

    @app.exception_handler(RequestValidationError)
    async def wrong_input(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            detail = f"the body is not JSON: {first['ctx']['error']} at character {first['loc'][1]}"
            return problem_reply(400, ErrorCode.INVALID_JSON, detail)
        causes = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        named = (e for e in error.errors() if e["loc"][1:])
        faults = [FieldFault(str(e["loc"][1]), e["msg"]) for e in named]
        return _reply(422, ErrorCode.INVALID_REQUEST, "; ".join(causes), None, faults)

    @app.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> Response:
        code = _CODE_OF_STATUS.get(error.status_code, ErrorCode.HTTP_ERROR)
        return _reply(error.status_code, code, error.detail, error.headers)

    @app.exception_handler(Exception)
    async def bug(_: Request, error: Exception) -> Response:
        return problem_reply(
            500, ErrorCode.INTERNAL_ERROR, "the service failed; its log has the cause"
        )


def _status_of(error: WeighbridgeError) -> int:
    if error.code in _STATUS_OF_CODE:
        return _STATUS_OF_CODE[error.code]
    if error.retryable:
        return 503
    return 409 if isinstance(error, JobStateError) else 422


def problem_reply(status: int, code: ErrorCode, detail: str) -> Response:
    return _reply(status, code, detail, None)


def _encodable(text: str) -> str:
    """A problem may quote the request, and JSON can spell text that is not Unicode."""
    return text.encode(errors="backslashreplace").decode()


def _reply(
    status: int,
    code: str,
    detail: str,
    headers: Mapping[str, str] | None,
    faults: Sequence[FieldFault] = (),
) -> Response:
    problem = Problem(
        title=HTTPStatus(status).phrase,
        status=status,
        detail=_encodable(detail),
        code=code,
        errors=[FieldProblem(field=_encodable(f), message=_encodable(m)) for f, m in faults],
    )
    headers = headers or _HEADERS_OF_STATUS.get(status)
    return Response(problem.model_dump_json(), status, headers, MEDIA_TYPE)
