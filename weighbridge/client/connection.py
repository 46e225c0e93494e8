"""Makes HTTP calls, repeats those that may yet succeed, and words errors with their cure."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import quote

import httpx2
from pydantic import BaseModel, Field, ValidationError

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError, TransientError, WeighbridgeError
from weighbridge.contract.options import FROM_NEWER_VERSION
from weighbridge.storage.retries import asked_wait, retry
from weighbridge.storage.settings import EnvironmentSettings

DEFAULT_URL = "http://127.0.0.1:8000"

# A plan, or a wait for a job's end, may take 300 s.
_TIMEOUT = httpx2.Timeout(330, connect=5)
_FIRST_CONTACT_SECONDS = 2
_BUSY = (429, 502, 503, 504)

_Result = TypeVar("_Result")
_Model = TypeVar("_Model", bound=BaseModel)


class _ClientSettings(EnvironmentSettings):
    url: str = Field(DEFAULT_URL, alias="WEIGHBRIDGE_URL")
    token: str = Field("", alias="WEIGHBRIDGE_TOKEN", repr=False)


def job_route(job_id: str, *rest: str) -> str:
    if not re.fullmatch(r"[\w-]+", job_id):
        raise RequestError(ErrorCode.JOB_NOT_FOUND, f"{job_id!r} is not a job's id")
    return quote("/".join(("/jobs", job_id, *rest)))


class Connection:
    def __init__(self, url: str | None, token: str | None, retry_seconds: float) -> None:
        settings = _ClientSettings.read()
        token = (token or settings.token).strip()
        if not re.fullmatch("[!-~]*", token):
            message = "a token is ASCII without spaces; check yours"
            raise RequestError(ErrorCode.UNAUTHORIZED, message)
        base = _parse_url(url or settings.url)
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
        self,
        read: Callable[[httpx2.Response], _Result],
        method: str,
        route: str,
        fresh_options: Callable[[], dict[str, Any]] = dict,
        **options: Any,
    ) -> _Result:
        """Makes a call that is safe to repeat. Each attempt calls `fresh_options`, then `read`."""
        return retry(
            lambda: self._attempt(read, method, route, options | fresh_options()), self._max_wait
        )

    def _attempt(
        self, read: Callable[[httpx2.Response], _Result], method: str, route: str, options: Any
    ) -> _Result:
        try:
            with self._http.stream(method, route, **options) as reply:
                self._has_answered = True
                if reply.is_success:
                    return read(reply)
                reply.read()
        except httpx2.RequestError as cause:
            raise TransientError(
                ErrorCode.SERVICE_UNREACHABLE,
                f"cannot reach {self.url} ({cause or type(cause).__name__}); start it with "
                "`weighbridge serve`, or set WEIGHBRIDGE_URL to where it runs",
            ) from cause
        raise self._refusal(reply)

    def _max_wait(self, error: TransientError) -> float:
        # An address that has never answered is more likely wrong than restarting.
        never_sent = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
        if never_sent and not self._has_answered:
            return min(self._retry_seconds, _FIRST_CONTACT_SECONDS)
        return self._retry_seconds

    def _refusal(self, reply: httpx2.Response) -> WeighbridgeError:
        status, wait = reply.status_code, asked_wait(reply.headers)
        try:
            problem = reply.json()
            code, message = str(problem["code"]), str(problem["detail"])
        except (ValueError, TypeError, KeyError):
            # The service's own 500 has a code. One without is a proxy's, or a stopping server's.
            if status not in (*_BUSY, 408, 500):
                return self._unexpected(f"{status} {reply.reason_phrase}")
            message = f"{self.url} answered {status}; try again later"
            return TransientError(ErrorCode.SERVICE_UNREACHABLE, message, wait)
        if (status, code) == (404, ErrorCode.NOT_FOUND):
            return self._unexpected("that it has no such route")
        if code == ErrorCode.UNAUTHORIZED:
            cause = "does not know this token" if self._has_token else "needs a token"
            message = f"{self.url} {cause}; set WEIGHBRIDGE_TOKEN to one that its operator gave you"
        if status in _BUSY:
            return TransientError.relayed(code, message, wait)
        return (RequestError if status < 500 else WeighbridgeError).relayed(code, message)

    def _unexpected(self, what: str) -> WeighbridgeError:
        message = f"{self.url} answered {what}; check the address, and that the versions match"
        return WeighbridgeError(ErrorCode.UNEXPECTED_REPLY, message)


def _parse_url(text: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL):
        url = httpx2.URL(text)
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 1 << 16:
            return url
    message = f"the service's address must look like {DEFAULT_URL}"
    raise RequestError(ErrorCode.INVALID_SETTING, message)
