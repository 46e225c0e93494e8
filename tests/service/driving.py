"""Drives a running service as a pipeline would, and gets in the way of its subprocesses."""

import os
from contextlib import suppress

import psutil

from tests.servers import wait_until

UNREACHABLE_GATES = {"gates": {"min_sqnr_db": 90}}


def fp8(source, **fields):
    return {"source": str(source), "target": {"format": "fp8"}, **fields}


def submit(api, request):
    reply = api.post("/jobs", json=request)
    assert reply.status_code == 202, reply.text
    return reply.json()["id"]


def finish(api, job_id, seconds=120):
    def ended():
        job = api.get(f"/jobs/{job_id}", params={"wait": 30}).raise_for_status().json()
        return job["finished_at"] and job

    return wait_until(ended, "the job to end", seconds)


def wait_until_running(api, job_id):
    wait_until(lambda: api.get(f"/jobs/{job_id}").json()["status"] == "running", "the job to start")


def events(api, job_id, kind=None, stage=None):
    found = api.get(f"/jobs/{job_id}/events").raise_for_status().json()["events"]
    return [e for e in found if kind in (None, e["type"]) and stage in (None, e["stage"])]


def problem(reply):
    """The status and the code, once the reply has proved to be a problem document."""
    assert reply.headers["content-type"] == "application/problem+json", reply.text
    document = reply.json()
    assert set(document) - {"errors"} == {"type", "title", "status", "detail", "code"}
    assert document["status"] == reply.status_code
    return reply.status_code, document["code"]


def freeze_unit_processes(parent, count):
    """A unit that is given to one of these stays `running` for as long as the test needs."""

    def unit_processes():
        """Each leads a session of its own."""
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            children = psutil.Process(parent.pid).children(recursive=True)
            found = [child for child in children if os.getsid(child.pid) == child.pid]
            return found if len(found) == count else None

    processes = wait_until(unit_processes, f"{count} unit processes")
    for process in processes:
        process.suspend()
    return processes
