"""Ends a call properly when its client has gone, or when the API shuts down."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from weighbridge.contract.error_codes import ErrorCode
from weighbridge_service.api.problems import problem_reply

T = TypeVar("T")


class ShutdownReplies:
    """This middleware answers 503 to a call that uvicorn cancels at shutdown, not a bare 500."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def send_and_note(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        except asyncio.CancelledError:
            if has_begun or scope["type"] != "http":
                raise
            reply = problem_reply(
                503, ErrorCode.NOT_READY, "this API process is shutting down; try again"
            )
            await reply(scope, receive, send)


async def unless_hung_up(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Returns the result of `work`, or cancels it and raises `ClientDisconnect`."""

    async def listen() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working, listening = asyncio.create_task(work), asyncio.create_task(listen())
    try:
        await asyncio.wait([working, listening], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        listening.result()
        raise ClientDisconnect
    finally:
        working.cancel()
        listening.cancel()
