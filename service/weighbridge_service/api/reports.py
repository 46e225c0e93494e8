"""These routes serve the reports of ended jobs, one by one and side by side."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.job import Job
from weighbridge.contract.report import Report
from weighbridge.stages.protocol import JobContext
from weighbridge_service.api.inputs import JobId, TheBackend
from weighbridge_service.api.problems import problem_responses
from weighbridge_service.api.subprocesses import MEDIA_TYPES, Wanted, respond_from_subprocess
from weighbridge_service.backend import Backend
from weighbridge_service.comparing.documents import MAX_RESULTS, Comparison
from weighbridge_service.stored_reports import read_report, report_file
from weighbridge_workers.transitions import JobStateError

MAX_INLINE_REPORT_BYTES = 1 << 20
"""A larger report is read in a subprocess."""

_PROBLEMS = problem_responses(404, 409, 410, 422, 503)
# The sandbox gives a page an origin of its own, away from the dashboard's token.
_PAGE_HEADERS = {
    "Content-Security-Policy": "sandbox allow-scripts allow-modals",
    "X-Content-Type-Options": "nosniff",
}

router = APIRouter(tags=["outputs"])

_JobIds = Annotated[
    list[str],
    Query(min_length=2, max_length=MAX_RESULTS, description="A job's `id`, once for each job."),
]


def _as_text(suffix: str) -> dict[str, Any]:
    content = {MEDIA_TYPES[suffix]: {"schema": {"type": "string"}}}
    return {"response_class": Response, "responses": {200: {"content": content}, **_PROBLEMS}}


def _with_report(backend: Backend, id: str) -> tuple[Job, JobContext]:
    job = backend.job(id)
    if job.finished_at is None:
        message = f"job {id} is {job.status}; it has no report yet"
        raise JobStateError(ErrorCode.JOB_NOT_ENDED, message)
    if job.status not in ("succeeded", "rejected"):
        message = f"job {id} ended as {job.status}, so it has no report"
        raise JobStateError(ErrorCode.NO_REPORT, message)
    return job, backend.ledger.context(id)


async def _render(call: Request, backend: Backend, ids: list[str], suffix: str) -> Response:
    """Answers with one job's report, or with the comparison of several."""
    ended = [await run_in_threadpool(_with_report, backend, id) for id in dict.fromkeys(ids)]
    wanted = Wanted("comparison" if ids[1:] else "report", ended[0][1], ended, suffix)
    reply = await respond_from_subprocess(call, wanted)
    reply.headers.update(_PAGE_HEADERS)
    return reply


@router.get("/jobs/{id}/report", response_model=Report, responses=_PROBLEMS)
async def get_report(id: JobId, call: Request, backend: TheBackend) -> Response:
    """What the checks found. Jobs that succeeded or were rejected have a report."""
    _, context = await run_in_threadpool(_with_report, backend, id)
    file = await run_in_threadpool(report_file, context.workspace)
    if file.size > MAX_INLINE_REPORT_BYTES:
        return await _render(call, backend, [id], ".json")
    text = await run_in_threadpool(lambda: read_report(file).model_dump_json())
    return Response(text, media_type="application/json")


@router.get("/jobs/{id}/report.md", **_as_text(".md"))
async def get_markdown_report(id: JobId, call: Request, backend: TheBackend) -> Response:
    """The report as Markdown, short enough for a comment on a pull request."""
    return await _render(call, backend, [id], ".md")


@router.get("/jobs/{id}/report.html", **_as_text(".html"))
async def get_html_report(id: JobId, call: Request, backend: TheBackend) -> Response:
    """The report as one page that loads nothing else."""
    return await _render(call, backend, [id], ".html")


@router.get("/comparison", response_model=Comparison, responses=_PROBLEMS)
async def compare_jobs(job: _JobIds, call: Request, backend: TheBackend) -> Response:
    """Sets the results of several jobs side by side, and says which are best for their size."""
    return await _render(call, backend, job, ".json")
