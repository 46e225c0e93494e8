"""Hands the routes their backend, and a request body of bounded size."""

from typing import Annotated, Any

from fastapi import Body, Depends, Header, Path, Request
from pydantic import BeforeValidator
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.parsing import parse_request
from weighbridge.contract.request import JobRequest
from weighbridge_service.backend import Backend

MAX_BODY_BYTES = 1 << 20


class BodyLimit:
    """The limit counts the bytes that arrive, since a chunked body declares no length."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > MAX_BODY_BYTES:
                raise HTTPException(413, "the body is over 1 MiB")
            return message

        await self._app(scope, receive_within_limit, send)


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


def _parse(body: Any) -> JobRequest:
    """Parses the body with the command line's messages, as pydantic lets `RequestError` through."""
    if isinstance(body, bytes):
        message = "send the job as JSON, with the header 'Content-Type: application/json'"
        raise RequestError(ErrorCode.UNSUPPORTED_MEDIA_TYPE, message)
    return parse_request(body)


TheBackend = Annotated[Backend, Depends(_backend)]
JobId = Annotated[str, Path(description="The job's `id`.")]
RequestBody = Annotated[JobRequest, BeforeValidator(_parse), Body()]
IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        min_length=1,
        max_length=255,
        description="The same call under the same key returns the job that it made the first time.",
    ),
]
BODY_PROBLEMS = (400, 413, 415, 422, 429, 503)
