"""Stands in front of an HTTP server on loopback, and holds each request back for a while.

Bodies pass through the kernel without a copy, so that it takes little of the machine.
"""

import fcntl
import os
import re
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlsplit

_PIPE_BYTES = 1 << 20
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


class _Pipe:
    def __init__(self, source: socket.socket, sink: socket.socket) -> None:
        self._source, self._sink = source.fileno(), sink.fileno()
        self._outlet, self._inlet = os.pipe()
        fcntl.fcntl(self._inlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def pass_on(self, size: int) -> None:
        """Stops early if the source ends."""
        while size and (held := os.splice(self._source, self._inlet, min(size, _PIPE_BYTES))):
            size -= held
            while held:
                held -= os.splice(self._outlet, self._sink, held)

    def close(self) -> None:
        os.close(self._outlet)
        os.close(self._inlet)


def _read_head(client: socket.socket) -> bytes:
    """With whatever part of the body came along. Empty once the client has left."""
    data = b""
    while b"\r\n\r\n" not in data:
        if not (more := client.recv(1 << 14)):
            return b""
        data += more
    return data


def _relay_requests(client: socket.socket, server: socket.socket, seconds: float) -> None:
    with closing(_Pipe(client, server)) as pipe, suppress(OSError):
        while data := _read_head(client):
            time.sleep(seconds)
            server.sendall(data)
            head, _, body = data.partition(b"\r\n\r\n")
            if length := _LENGTH.search(head):
                pipe.pass_on(int(length[1]) - len(body))
    with suppress(OSError):
        server.shutdown(socket.SHUT_RDWR)


def _relay_replies(server: socket.socket, client: socket.socket) -> None:
    with closing(_Pipe(server, client)) as pipe, suppress(OSError):
        pipe.pass_on(sys.maxsize)
    with suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)


@contextmanager
def delay_proxy(endpoint: str, seconds: float) -> Iterator[str]:
    """Yields its URL."""
    upstream = urlsplit(endpoint)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection((upstream.hostname, upstream.port)) as server:
                for end in (server, self.request):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                replies = threading.Thread(target=_relay_replies, args=(server, self.request))
                replies.start()
                _relay_requests(self.request, server, seconds)
                replies.join()

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_address[1]}"
        finally:
            proxy.shutdown()
