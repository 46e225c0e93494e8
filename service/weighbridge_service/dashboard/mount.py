"""Serves the dashboard and the API docs. They hold no data, so they need no token."""

import mimetypes
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles

from weighbridge_service.dashboard import STATIC_FOLDER

_HEADERS = {
    # Swagger UI sets inline styles. Scripts and connections stay with this origin.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    # Browsers ask again each time, so that an upgrade never mixes old modules with new.
    "Cache-Control": "no-cache",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class _Files(StaticFiles):
    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers.update(_HEADERS)
        return response


def mount_dashboard(app: FastAPI) -> None:
    mimetypes.add_type("text/javascript", ".js")  # The system's table may be wrong.
    files = _Files(directory=STATIC_FOLDER, packages=[("fastapi_swagger", "resources")])

    async def dashboard(request: Request) -> Response:
        return await files.get_response("index.html", request.scope)

    async def docs(request: Request) -> Response:
        return await files.get_response("docs.html", request.scope)

    app.add_route("/", dashboard, include_in_schema=False)
    app.add_route("/docs", docs, include_in_schema=False)
    app.mount("/static", files)
