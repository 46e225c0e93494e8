"""HTTP calls that are made again when that is worth it, and errors that say what to do."""

import os
import random
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import quote

import httpx2
from pydantic import BaseModel, ValidationError

from weighbridge.errors import RequestError, TransientError, WeighbridgeError
from weighbridge.request import FROM_NEWER_VERSION

DEFAULT_URL = "http://127.0.0.1:8000"

# A plan, or a wait for a job's end, may take 300 s.
_TIMEOUT = httpx2.Timeout(330, connect=5)
_FIRST_CONTACT_SECONDS = 2
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 8
_BUSY = (429, 502, 503, 504)

_Result = TypeVar("_Result")
_Model = TypeVar("_Model", bound=BaseModel)


def job_route(job_id: str, *rest: str) -> str:
    if not re.fullmatch(r"[\w-]+", job_id):
        raise RequestError("job_not_found", f"{job_id!r} is not a job's id")
    return quote("/".join(("/jobs", job_id, *rest)))


class Connection:
    def __init__(self, url: str | None, token: str | None, retry_seconds: float) -> None:
        url = url or os.environ.get("WEIGHBRIDGE_URL") or DEFAULT_URL
        token = (token or os.environ.get("WEIGHBRIDGE_TOKEN", "")).strip()
        if not re.fullmatch("[!-~]*", token):
            raise RequestError("unauthorized", "a token is ASCII without spaces; check yours")
        base = _parse_url(url)
        self.url = str(base.copy_with(userinfo=b"")).rstrip("/")
        self._http = httpx2.Client(
            base_url=base,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=_TIMEOUT,
            # A proxy would look for the service on its own machine.
            trust_env=base.host not in ("localhost", "127.0.0.1", "::1"),
        )
        self._has_token = bool(token)
        self._retry_seconds = retry_seconds
        self._has_answered = False

    def close(self) -> None:
        self._http.close()

    def call(self, model: type[_Model], method: str, route: str, **options: Any) -> _Model:
        content = self.stream(httpx2.Response.read, method, route, **options)
        try:
            return model.model_validate_json(content, context=FROM_NEWER_VERSION)
        except ValidationError:
            raise self._unexpected("with a document that this version cannot read") from None

    def stream(
        self, read: Callable[[httpx2.Response], _Result], method: str, route: str, **options: Any
    ) -> _Result:
        """`read` starts afresh at each attempt. The call must be safe to repeat."""
        pause, failing_since = _FIRST_PAUSE_SECONDS, None
        while True:
            patience, asked_pause = self._retry_seconds, 0
            try:
                with self._http.stream(method, route, **options) as reply:
                    self._has_answered = True
                    if reply.is_success:
                        return read(reply)
                    reply.read()
                error = self._refusal(reply)
                retry_after = reply.headers.get("Retry-After", "")
                asked_pause = int(retry_after) if retry_after.isdecimal() else 0
            except httpx2.RequestError as cause:
                error = TransientError(
                    "service_unreachable",
                    f"cannot reach {self.url} ({cause or type(cause).__name__}); start it with "
                    "`weighbridge serve`, or set WEIGHBRIDGE_URL to where it runs",
                )
                # An address that has never answered is more likely wrong than restarting.
                never_sent = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout)
                if never_sent and not self._has_answered:
                    patience = min(patience, _FIRST_CONTACT_SECONDS)
            failing_since = failing_since or time.monotonic()
            sleep = max(asked_pause, pause * random.uniform(0.75, 1))
            if not error.retryable or time.monotonic() + sleep > failing_since + patience:
                raise error
            time.sleep(sleep)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _refusal(self, reply: httpx2.Response) -> WeighbridgeError:
        status = reply.status_code
        try:
            problem = reply.json()
            code, message = str(problem["code"]), str(problem["detail"])
        except (ValueError, TypeError, KeyError):
            if status not in _BUSY:
                return self._unexpected(f"{status} {reply.reason_phrase}")
            code, message = "service_unreachable", f"{self.url} answered {status}; try again later"
        if (status, code) == (404, "not_found"):
            return self._unexpected("that it has no such route")
        if code == "unauthorized":
            cause = "does not know this token" if self._has_token else "needs a token"
            message = f"{self.url} {cause}; set WEIGHBRIDGE_TOKEN to one that its operator gave you"
        if status in _BUSY:
            return TransientError(code, message)
        return (RequestError if status < 500 else WeighbridgeError)(code, message)

    def _unexpected(self, what: str) -> WeighbridgeError:
        message = f"{self.url} answered {what}; check the address, and that the versions match"
        return WeighbridgeError("unexpected_reply", message)


def _parse_url(text: str) -> httpx2.URL:
    try:
        url = httpx2.URL(text)
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 1 << 16:
            return url
    except httpx2.InvalidURL:
        pass
    raise RequestError("invalid_setting", f"the service's address must look like {DEFAULT_URL}")
