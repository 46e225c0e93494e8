"""Calls the HTTP service from Python."""

import math
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from weighbridge.client.connection import DEFAULT_URL, Connection, job_route
from weighbridge.client.download import download_output
from weighbridge.contract.document import Document
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.job import Event, Job, Plan, Status
from weighbridge.contract.parsing import Location, request_from_arguments
from weighbridge.contract.report import Report

__all__ = ["DEFAULT_URL", "Client"]

_TargetArgument = str | Mapping[str, Any] | None

_POLL_SECONDS = 25  # within the idle limit of common proxies
_PAUSE_SECONDS = 0.1  # A service that is stopping answers at once.
JOBS_PER_PAGE = 100
EVENTS_PER_PAGE = 1000


class _JobPage(Document):
    jobs: list[Job]
    next_cursor: str | None


class _EventPage(Document):
    events: list[Event]


class Client:
    """A client's `url` and `token` default to `WEIGHBRIDGE_URL` and `WEIGHBRIDGE_TOKEN`.

    A call that the network or a busy service fails is made again for up to `retry_seconds`. Every
    error is a `WeighbridgeError` with the service's `code`.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, *, retry_seconds: float = 60
    ) -> None:
        self._connection = Connection(url, token, retry_seconds)

    @property
    def url(self) -> str:
        return self._connection.url

    def submit(
        self,
        source: Location,
        target: _TargetArgument = None,
        destination: Location | None = None,
        *,
        idempotency_key: str | None = None,
        **fields: Any,
    ) -> Job:
        """Takes the arguments of `weighbridge.convert`; with no `target`, the job only validates.

        However often the call is made again, it makes one job. Give an `idempotency_key` for that
        to hold across runs of your program too.
        """
        body = _body(source, target, fields | {"destination": destination})
        headers = _idempotency_header(idempotency_key)
        return self._connection.call(Job, "POST", "/jobs", json=body, headers=headers)

    def plan(self, source: Location, target: _TargetArgument = None, **fields: Any) -> Plan:
        return self._connection.call(Plan, "POST", "/plans", json=_body(source, target, fields))

    def job(self, job_id: str, *, wait: float = 0) -> Job:
        """Returns the job once it has ended, or as it is after `wait` seconds (at most 300)."""
        return self._connection.call(Job, "GET", job_route(job_id), params={"wait": wait})

    def wait(self, job_id: str, timeout: float | None = None) -> Job:
        """Returns the ended job, whatever its `status`. On `TimeoutError`, the job goes on."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            job = self.job(job_id, wait=max(0, min(_POLL_SECONDS, deadline - time.monotonic())))
            if job.finished_at:
                return job
            if time.monotonic() >= deadline:
                raise TimeoutError(f"job {job_id} is still {job.status} after {timeout} s")
            time.sleep(_PAUSE_SECONDS)

    def jobs(
        self, status: Status | None = None, labels: Mapping[str, str] | None = None
    ) -> Iterator[Job]:
        """Yields the jobs, the newest first. Pages are fetched as they are needed."""
        query: dict[str, Any] = {"limit": JOBS_PER_PAGE, **({"status": status} if status else {})}
        query["label"] = [f"{name}={value}" for name, value in (labels or {}).items()]
        while True:
            page = self._connection.call(_JobPage, "GET", "/jobs", params=query)
            yield from page.jobs
            if page.next_cursor is None:
                return
            query["cursor"] = page.next_cursor

    def report(self, job_id: str) -> Report:
        return self._connection.call(Report, "GET", job_route(job_id, "report"))

    def events(self, job_id: str) -> Iterator[Event]:
        """Yields all of the job's events so far, the oldest first."""
        query, route = {"after": 0, "limit": EVENTS_PER_PAGE}, job_route(job_id, "events")
        while events := self._connection.call(_EventPage, "GET", route, params=query).events:
            yield from events
            query["after"] = events[-1].number

    def cancel(self, job_id: str) -> Job:
        """Cancels the job, which stays `running` until its work has stopped; `wait` for that."""
        return self._connection.call(Job, "POST", job_route(job_id, "cancel"))

    def retry(self, job_id: str, *, idempotency_key: str | None = None) -> Job:
        """Returns a new job with the same request."""
        route, headers = job_route(job_id, "retry"), _idempotency_header(idempotency_key)
        return self._connection.call(Job, "POST", route, headers=headers)

    def download(
        self,
        job_id: str,
        folder: Location,
        *,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> list[Path]:
        """Fetches what `folder` lacks of the published files, and checks each one's SHA-256."""
        job = self.job(job_id)
        if job.output is None:
            cause = f"is {job.status}" if job.request.target else "only validates"
            raise RequestError(ErrorCode.NOT_PUBLISHED, f"job {job_id} {cause}, so it has no files")
        return download_output(self._connection, job.id, job.output, Path(folder), on_progress)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _body(source: Location, target: _TargetArgument, fields: Mapping[str, Any]) -> dict[str, Any]:
    request = request_from_arguments(source, target, fields)
    return request.model_dump(mode="json", exclude_unset=True)


def _idempotency_header(key: str | None) -> dict[str, str]:
    if key and not (key.isascii() and key.isprintable() and key == key.strip()):
        message = "an idempotency key is printable ASCII, unpadded"
        raise RequestError(ErrorCode.INVALID_REQUEST, message)
    return {"Idempotency-Key": key or uuid.uuid4().hex}
