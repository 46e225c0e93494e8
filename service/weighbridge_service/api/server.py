"""Runs the API under uvicorn, with time limits for stalled clients and an orderly shutdown."""

import asyncio
import socket

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from weighbridge_service.api.app import create_app
from weighbridge_service.backend import Backend

STALL_SECONDS = 60.0
"""A client has this long to send a whole request, and to take any part of a reply."""

_KEEP_ALIVE_SECONDS = 620
"""A load balancer must close an idle connection first. Google's waits 600 s, and AWS's 60 s."""

_DRAIN_SECONDS = 5
_CHECKS_PER_LIMIT = 6


class _Protocol(H11Protocol):
    """Drops a stalled client. uvicorn itself limits only the time between two requests."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._stalled_checks = self._unsent_bytes = 0
        self._schedule_check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._stalled_checks = 0
        super().resume_writing()

    def on_response_complete(self) -> None:
        self._stalled_checks = 0
        super().on_response_complete()

    def _schedule_check(self) -> None:
        self._next_check = self.loop.call_later(STALL_SECONDS / _CHECKS_PER_LIMIT, self._check)

    def _check(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        is_idle = self.timeout_keep_alive_task is not None
        owes_request = not is_idle and self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        is_stalled = owes_request or 0 < self._unsent_bytes <= unsent
        self._stalled_checks = self._stalled_checks + 1 if is_stalled else 0
        self._unsent_bytes = unsent
        if self._stalled_checks >= _CHECKS_PER_LIMIT:
            self.transport.abort()
        else:
            self._schedule_check()


class Server(uvicorn.Server):
    def __init__(self, backend: Backend) -> None:
        config = uvicorn.Config(
            create_app(backend),
            http=_Protocol,
            log_config=None,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        super().__init__(config)
        self._backend = backend

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._backend.stopping.set()
        await super().shutdown(sockets)
