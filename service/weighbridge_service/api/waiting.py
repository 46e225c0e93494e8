"""Waits for a job's end by asking the ledger, which cannot tell an API process by itself."""

import asyncio
import time

from fastapi.concurrency import run_in_threadpool

from weighbridge.contract.job import Job
from weighbridge_service.backend import Backend

_FASTEST_POLL_SECONDS = 0.01
_POLL_SECONDS = 0.2
_SLOWEST_POLL_SECONDS = 1.0
_QUICK_POLLS_A_SECOND = 200
"""All waiters share this rate, since in embedded mode polls take time from the jobs."""

_waiters: set[object] = set()


async def wait_for_end(backend: Backend, job_id: str, seconds: float) -> Job:
    """Returns the job as soon as it has ended, the time is up, or the API shuts down."""
    started, waiter = time.monotonic(), object()
    _waiters.add(waiter)
    try:
        while True:
            job = await run_in_threadpool(backend.job, job_id)
            waited = time.monotonic() - started
            if job.finished_at or waited >= seconds or backend.stopping.is_set():
                return job
            await asyncio.sleep(min(_pause(job, waited), seconds - waited))
    finally:
        _waiters.remove(waiter)


def _pause(job: Job, waited: float) -> float:
    # A young job may be about to end, so it is looked at often, unless many are waiting.
    age = time.time() - job.created_at.timestamp()
    quick = max(_FASTEST_POLL_SECONDS, age / 20, len(_waiters) / _QUICK_POLLS_A_SECOND)
    pause = min(quick, _POLL_SECONDS)
    # The longer a caller has waited, the less a late answer matters.
    return min(max(pause, waited / 20), _SLOWEST_POLL_SECONDS)
