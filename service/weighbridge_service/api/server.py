"""Runs the API under uvicorn, with time limits for stalled clients and an orderly shutdown."""

import asyncio
import socket

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge_service.api.app import create_app
from weighbridge_service.backend import Backend

CLIENT_STALL_SECONDS = 60.0
"""A client has this long to send a whole request, and to take any part of a reply."""

_KEEP_ALIVE_SECONDS = 620
"""A load balancer must close an idle connection first. Google's waits 600 s, and AWS's 60 s."""

_DRAIN_SECONDS = 5
_CHECKS_PER_LIMIT = 6


class _Protocol(H11Protocol):
    """This protocol drops a stalled client. uvicorn limits only the time between two requests."""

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
        self._next_check = self.loop.call_later(
            CLIENT_STALL_SECONDS / _CHECKS_PER_LIMIT, self._check
        )

    def _check(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        is_idle = self.timeout_keep_alive_task is not None
        owes_request = not is_idle and self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        takes_no_reply = self._unsent_bytes > 0 and unsent >= self._unsent_bytes
        is_stalled = owes_request or takes_no_reply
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


def listen(host: str, port: int) -> socket.socket:
    """Returns a listening socket. An empty `host` means every address of IPv4 and IPv6."""
    on_both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if on_both or ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=on_both)
    except (OSError, OverflowError) as error:
        message = f"cannot listen on {host}:{port}: {error}; choose another --host or --port"
        raise RequestError(ErrorCode.CANNOT_LISTEN, message) from None
    # Connections inherit this option. asyncio sets it only on sockets that it made itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
