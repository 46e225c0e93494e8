"""Serves the API under the path of `WEIGHBRIDGE_PUBLIC_URL`, whether or not a proxy strips it."""

from urllib.parse import unquote, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_ROUTE_ROOTS = ("/docs", "/jobs", "/metrics", "/plans", "/static", "/workers")
"""A prefix that is one of these cannot be told from the route, so the proxy has to strip it."""


class PathPrefix:
    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app = app
        self._prefix = unquote(prefix)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_relative_redirect(message: Message) -> None:
            # Starlette would name the host and the scheme that lie behind the proxy.
            if message.get("status") == 307:
                headers = MutableHeaders(scope=message)
                location = urlsplit(headers["location"])._replace(scheme="", netloc="").geturl()
                headers["location"] = "/" + location.lstrip("/")
            await send(message)

        if scope["type"] == "http" and self._prefix:
            path = scope["path"]
            # It comes twice from a program that appends one of our links to the service's address.
            while self._prefix not in _ROUTE_ROOTS and f"{path}/".startswith(f"{self._prefix}/"):
                path = path.removeprefix(self._prefix)
            scope = {**scope, "root_path": self._prefix, "path": self._prefix + path}
        await self._app(scope, receive, send_with_relative_redirect)
