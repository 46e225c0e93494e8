"""Submitting, watching and cancelling jobs, and the dry run."""

import asyncio
import time
from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from weighbridge.job import Job, Plan, Status
from weighbridge.report import Document
from weighbridge_service.api.inputs import BODY_PROBLEMS, RequestBody, TheBackend
from weighbridge_service.api.problems import documented

MAX_WAIT_SECONDS = 300
_POLL_SECONDS = 0.2

router = APIRouter(tags=["jobs"])


class JobPage(Document):
    jobs: list[Job]
    """The newest first."""

    next_cursor: str | None
    """Null on the last page."""


@router.post("/jobs", status_code=202, responses=documented(*BODY_PROBLEMS))
def submit_job(request: RequestBody, backend: TheBackend, response: Response) -> Job:
    """Queues a job. What is wrong with its checkpoint shows later, as the job's `error`."""
    job = backend.ledger.submit(backend.admission.admit(request))
    response.headers["Location"] = f"/jobs/{job.id}"
    return job


@router.post("/plans", responses=documented(*BODY_PROBLEMS))
def plan_job(request: RequestBody, backend: TheBackend) -> Plan:
    """Says what a job would write, from its source's headers. Nothing is stored."""
    from weighbridge.planning import plan_request

    return plan_request(backend.admission.check(request), backend.admission.allow)


@router.get("/jobs", responses=documented(422, 503))
def list_jobs(
    backend: TheBackend,
    status: Status | None = None,
    label: Annotated[
        tuple[Annotated[str, Field(pattern="=")], ...],
        Query(max_length=64, description="`name=value`. A job must have every label given."),
    ] = (),
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
    cursor: Annotated[
        str | None, Query(pattern="^[0-9a-f]{1,64}$", description="The last `next_cursor`.")
    ] = None,
) -> JobPage:
    jobs = backend.ledger.jobs(limit + 1, status, label, before=cursor)
    return JobPage(jobs=jobs[:limit], next_cursor=jobs[limit - 1].id if jobs[limit:] else None)


@router.get("/jobs/{id}", responses=documented(404, 422, 503))
async def get_job(
    id: str,
    backend: TheBackend,
    wait: Annotated[
        float,
        Query(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for the job to end."),
    ] = 0,
) -> Job:
    deadline = time.monotonic() + wait
    while True:
        job = await run_in_threadpool(backend.ledger.job, id)
        remaining = deadline - time.monotonic()
        if job.finished_at or remaining <= 0:
            return job
        await asyncio.sleep(min(remaining, _POLL_SECONDS))


@router.post("/jobs/{id}/cancel", responses=documented(404, 409, 422, 503))
def cancel_job(id: str, backend: TheBackend) -> Job:
    """A running job shows as `cancelled` once its work has stopped and its destination is clear."""
    return backend.ledger.cancel(id)
