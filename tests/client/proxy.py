"""A client whose calls pass a proxy that misbehaves."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.service.markup import TOKEN
from weighbridge import Client


@contextmanager
def through_proxy(url, *faults, always=None, **options):
    """Each call reaches the service. Each fault in turn spoils a reply: a status, or a function."""
    faults = list(faults)

    class Proxy(BaseHTTPRequestHandler):
        def relay(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = dict(self.headers)
            reply = httpx.request(
                self.command, url + self.path, content=sent, headers=headers, trust_env=False
            )
            fault = faults.pop(0) if faults else always
            if isinstance(fault, int):
                return self.send_error(fault)
            self.send_response(reply.status_code)
            content = fault(reply.content) if fault else reply.content
            self.send_header("Content-Length", max(len(reply.content), len(content)))
            self.end_headers()
            return self.wfile.write(content)

        do_GET = do_POST = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            with Client(f"http://127.0.0.1:{server.server_port}", TOKEN, **options) as client:
                yield client
        finally:
            server.shutdown()
    assert faults == []
