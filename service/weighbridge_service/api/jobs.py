"""These routes submit, plan, show, cancel and retry jobs."""

import hashlib
import json
import threading
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from weighbridge.contract.document import Document
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import TransientError
from weighbridge.contract.job import Event, Job, Plan, Status
from weighbridge.stages.protocol import JobContext
from weighbridge_service.api.inputs import (
    BODY_PROBLEMS,
    IdempotencyKey,
    JobId,
    RequestBody,
    TheBackend,
)
from weighbridge_service.api.interruptions import unless_hung_up
from weighbridge_service.api.problems import problem_responses
from weighbridge_service.api.subprocesses import Wanted, respond_from_subprocess
from weighbridge_service.api.waiting import wait_for_end
from weighbridge_service.backend import Backend
from weighbridge_workers.gpu_check import require_gpu_driver
from weighbridge_workers.records import Idempotency

MAX_WAIT_SECONDS = 300
MAX_PLANS_AT_ONCE = 16
MAX_PAGE_CHARACTERS = 4 << 20

_planners = threading.BoundedSemaphore(MAX_PLANS_AT_ONCE)

router = APIRouter(tags=["jobs"])


class JobPage(Document):
    jobs: list[Job]
    """The newest first."""

    next_cursor: str | None
    """Null on the last page only: a page of large jobs may have fewer than `limit`."""


class EventPage(Document):
    events: list[Event]
    """The oldest first. A page that is full may be followed by more."""


def _submit(
    backend: Backend, context: JobContext, key: str | None, asked: object, response: Response
) -> Job:
    def digest(value: object) -> str:
        return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()

    idempotency = Idempotency(key=digest(key), request=digest(asked)) if key else None
    job = backend.restorer.submit(context, idempotency, backend.settings.max_jobs)
    response.headers["Location"] = f"{backend.settings.path_prefix}/jobs/{job.id}"
    return job


@router.post("/jobs", status_code=202, responses=problem_responses(*BODY_PROBLEMS))
def submit_job(
    request: RequestBody, backend: TheBackend, response: Response, key: IdempotencyKey = None
) -> Job:
    """Queues a job. What is wrong with its checkpoint shows later, as the job's `error`."""
    # Without defaults, a key still matches after an upgrade that adds a field.
    asked = request.model_dump(mode="json", exclude_defaults=True)
    if request.runtime and request.target:  # An option that is left out may then take any value.
        asked["target"] = request.target.model_dump(mode="json", exclude_unset=True)
    return _submit(backend, backend.admission.admit(request), key, asked, response)


@router.post("/plans", response_model=Plan, responses=problem_responses(*BODY_PROBLEMS))
async def plan_job(request: RequestBody, call: Request, backend: TheBackend) -> Response:
    """Says what a job would write, or what would stop it at its start. Nothing is stored."""
    context = await run_in_threadpool(backend.admission.admit, request)
    if backend.settings.ledger_folder:  # A cluster's job waits for a GPU worker instead.
        require_gpu_driver(request)
    if not _planners.acquire(blocking=False):
        message = f"{MAX_PLANS_AT_ONCE} plans are being made, which is the limit; try again soon"
        raise TransientError(ErrorCode.TOO_MANY_PLANS, message)
    try:
        return await respond_from_subprocess(call, Wanted("plan", context))
    finally:
        _planners.release()


@router.get("/jobs", responses=problem_responses(422, 503))
def list_jobs(
    backend: TheBackend,
    status: Annotated[Status | None, Query(description="Only jobs with this status.")] = None,
    label: Annotated[
        tuple[Annotated[str, Field(pattern="=")], ...],
        Query(max_length=64, description="`name=value`. A job must have every label given."),
    ] = (),
    limit: Annotated[int, Query(ge=1, le=200, description="The most jobs on a page.")] = 50,
    cursor: Annotated[
        str | None, Query(pattern="^[0-9a-f]{1,64}$", description="The last `next_cursor`.")
    ] = None,
) -> JobPage:
    """Lists jobs, the newest first."""
    jobs: list[Job] = []
    size = 0
    for job in backend.ledger.jobs(status, label, before=cursor):
        if len(jobs) == limit or size >= MAX_PAGE_CHARACTERS:
            return JobPage(jobs=jobs, next_cursor=jobs[-1].id)
        jobs.append(job)
        size += len(job.model_dump_json())
    return JobPage(jobs=jobs, next_cursor=None)


@router.get("/jobs/{id}", responses=problem_responses(404, 422, 503))
async def get_job(
    id: JobId,
    call: Request,
    backend: TheBackend,
    wait: Annotated[
        float,
        Query(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for the job to end."),
    ] = 0,
) -> Job:
    """The job. With `wait`, it comes once it has ended, the time is up, or the API shuts down."""
    return await unless_hung_up(call, wait_for_end(backend, id, wait))


@router.get("/jobs/{id}/events", responses=problem_responses(404, 422, 503))
def list_events(
    id: JobId,
    backend: TheBackend,
    after: Annotated[int, Query(ge=0, le=10**9, description="The last `number` seen.")] = 0,
    limit: Annotated[int, Query(ge=1, le=1000, description="The most events on a page.")] = 1000,
) -> EventPage:
    """What happened to the job, unit by unit."""
    return EventPage(events=backend.ledger.store.events(backend.job(id).id, after, limit))


@router.post("/jobs/{id}/cancel", responses=problem_responses(404, 409, 422, 503))
def cancel_job(id: JobId, backend: TheBackend) -> Job:
    """A running job shows as `cancelled` once its work has stopped and its destination is clear."""
    return backend.restorer.cancel(backend.job(id).id)


@router.post(
    "/jobs/{id}/retry", status_code=202, responses=problem_responses(404, 409, 422, 429, 503)
)
def retry_job(
    id: JobId, backend: TheBackend, response: Response, key: IdempotencyKey = None
) -> Job:
    """Queues the same request as a new job, which takes over a failed job's finished shards."""
    context = backend.admission.admit_retry(backend.job(id), backend.ledger.context(id))
    return _submit(backend, context, key, {"retry_of": id}, response)
