"""A Llama of 0.2 MB to FP8 at level `weights`, against starting Python with numpy and pydantic.

A service's job is timed from `POST /jobs` until `GET /jobs/{id}?wait=` says `succeeded`. Each round
starts a new service, whose first job is sent as soon as it answers and its worker says `ready`.
Results go to a local folder, and both ledgers flush each step.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import httpx

from benchmarks.outputs import check_published
from benchmarks.processes import OUTPUT, WORK, conversion, take_turns
from benchmarks.table import Row, Timing
from tests import servers
from tests.models import write_llama

_PYTHON = [sys.executable, "-c", "import numpy, pydantic"]
_PEER = "Python"
_LATER_JOBS = 5
_MAX_TIME = 3

Deployment = Callable[[Path], AbstractContextManager[httpx.Client]]


@contextmanager
def _embedded(folder: Path) -> Iterator[httpx.Client]:
    with servers.service(folder) as (_, api):
        yield api


@contextmanager
def _cluster(folder: Path) -> Iterator[httpx.Client]:
    with servers.redis_server(folder) as url:
        settings = {
            "WEIGHBRIDGE_REDIS_URL": url,
            "WEIGHBRIDGE_STORE": str(folder / "store"),
            "WEIGHBRIDGE_ALLOW": str(folder),
        }
        with servers.service(folder, settings) as (_, api), servers.worker(folder, settings):
            yield api


def _job_seconds(api: httpx.Client, source: Path) -> float:
    asked = {"source": str(source), "target": {"format": "fp8"}, "validation": {"level": "weights"}}
    started = time.perf_counter()
    job = api.post("/jobs", json=asked).raise_for_status().json()
    job = api.get(f"/jobs/{job['id']}", params={"wait": 60}).raise_for_status().json()
    seconds = time.perf_counter() - started
    assert (job["status"], job["verdict"]) == ("succeeded", "pass"), job
    check_published(Path(job["output"]["uri"]))
    return seconds


def _python_seconds() -> float:
    started = time.perf_counter()
    subprocess.run(_PYTHON, check=True)
    return time.perf_counter() - started


def _served(mode: str, deployment: Deployment, rounds: int) -> Iterator[Row]:
    first, later, python = [], [], []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory(dir=WORK.resolve()) as folder:
            source = write_llama(Path(folder, "model"))
            with deployment(Path(folder)) as api:
                first.append(_job_seconds(api, source))
                for _ in range(_LATER_JOBS):
                    python.append(_python_seconds())
                    later.append(_job_seconds(api, source))
    for which, seconds in (("later jobs", later), ("first job", first)):
        ours = Timing("Weighbridge", seconds)
        yield Row(f"{mode}, {which}", ours, Timing(_PEER, python), max_time=_MAX_TIME)


def _command(rounds: int) -> Row:
    def check(name: str) -> None:
        if name != _PEER:
            check_published(OUTPUT)

    with tempfile.TemporaryDirectory() as folder:
        commands = {"Weighbridge": conversion(write_llama(folder), "--format fp8"), _PEER: _PYTHON}
        timings = take_turns(commands, OUTPUT, rounds, check)
    return Row("`weighbridge convert`, whole process", *timings.values(), max_time=_MAX_TIME)


def measure(rounds: int) -> Iterator[Row]:
    yield from _served("Embedded", _embedded, rounds)
    yield from _served("Redis and one Celery worker", _cluster, rounds)
    yield _command(rounds)
