"""Stands in front of an S3 server and spoils requests on demand."""

import http.client
import socket
import time
from collections import deque
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlsplit

from tests import servers

ERRORS = {"error": (500, "InternalError"), "throttle": (503, "SlowDown")}
TROUBLES = [*ERRORS, "lose request", "lose reply", "cut reply"]


class Troubles(deque):
    """A line of `TROUBLES`, of which each request takes the next, unless one of them lasts."""

    _lasting, _until = None, 0

    def last(self, trouble, seconds):
        self._lasting, self._until = trouble, max(self._until, time.monotonic() + seconds)

    def take(self):
        if time.monotonic() < self._until:
            return self._lasting
        with suppress(IndexError):
            return self.popleft()


class _Handler(servers.QuietHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body, trouble = self.body(), self.troubles.take()
        if trouble in ERRORS and self.command != "HEAD":
            status, code = ERRORS[trouble]
            return self.answer(status, f"<Error><Code>{code}</Code></Error>".encode())
        if trouble in ERRORS:
            return self.answer(ERRORS[trouble][0])
        if trouble == "lose request" or len(body) < int(self.headers.get("Content-Length", 0)):
            return self.hang_up()
        with closing(http.client.HTTPConnection(self.upstream, timeout=60)) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            reply = connection.getresponse()
            content = reply.read()
        if trouble == "lose reply":
            return self.hang_up()
        headers = {k: v for k, v in reply.getheaders() if k.lower() != "transfer-encoding"}
        self.send_response_only(reply.status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if trouble else content)
        return self.hang_up() if trouble else None

    def hang_up(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


@contextmanager
def s3_proxy(endpoint):
    """Yields its URL and its `Troubles`."""
    troubles = Troubles()
    fields = {"upstream": urlsplit(endpoint).netloc, "troubles": troubles}
    with servers.http_server(type("Handler", (_Handler,), fields)) as url:
        yield url, troubles
