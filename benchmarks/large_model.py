"""Validates 6 GB in FP8 against its source, streamed, on Celery workers of one thread and one core.

Memory is the most that one worker's processes held together. Each job has a new cluster, and so no
cache of the reference. This table has one round.
"""

import os
import shutil
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

import weighbridge
from benchmarks.checkpoints import llama_checkpoint
from benchmarks.cluster import cluster, hold_to_cores, seconds_of
from benchmarks.default_job import require_same_work
from benchmarks.processes import OUTPUT, WEIGHBRIDGE
from benchmarks.release import RELEASE, released_command
from benchmarks.table import Row, Timing
from tests import servers
from tests.faults.deployments import family
from tests.service.driving import events, submit

# Random weights agree on little, so no gate counts.
_VALIDATION = {"level": "generation", "enforce": False}
_SETTINGS = {"WEIGHBRIDGE_THREADS": "1", "OMP_NUM_THREADS": "1", "WEIGHBRIDGE_MODEL_MEMORY": "8GB"}


def _validate(
    name: str, source: Path, workers: int, program: Path = WEIGHBRIDGE, kills: bool = False
) -> tuple[Timing, dict]:
    with cluster(workers, program, **_SETTINGS) as (api, pids, _):
        hold_to_cores(pids)
        ended, sizes = threading.Event(), []

        def watch_memory() -> None:
            while not ended.wait(0.2):
                with suppress(psutil.Error):
                    sizes.extend(sum(p.memory_info().rss for p in family(pid)) for pid in pids)

        threading.Thread(target=watch_memory, daemon=True).start()
        request = {"source": str(OUTPUT), "reference": str(source), "validation": _VALIDATION}
        job_id = submit(api, request)
        if kills:
            servers.wait_until(
                lambda: len(events(api, job_id, "unit_finished", "generate")) >= 8, "half", 3600
            )
            for process in family(pids.pop()):
                process.kill()
        seconds = seconds_of(api, job_id)
        ended.set()
        starts = Counter(event["unit"] for event in events(api, job_id, "unit_started", "generate"))
        repeats = starts.total() - len(starts)
        print(f"{name}: {len(starts)} units ran the models, and {repeats} again", file=sys.stderr)
        if repeats > kills:
            raise AssertionError(f"{repeats} units were repeated")
        figures = api.get(f"/jobs/{job_id}/report").json()["generation"]
    return Timing(name, [seconds], max(sizes)), figures


def measure(rounds: int) -> Iterator[Row]:
    source = llama_checkpoint(48, with_tokenizer=True)
    shutil.rmtree(OUTPUT, ignore_errors=True)
    weighbridge.convert(source, "fp8", OUTPUT, validation={"level": "weights"})
    os.sync()
    one, expected = _validate("One worker", source, 1)
    two, figures = _validate("Two workers", source, 2)
    yield Row("Two workers", two, one, min_speed=1.7)
    killed, after_kill = _validate("One of two is killed", source, 2, kills=True)
    if not expected == figures == after_kill:
        raise AssertionError("the figures depend on the workers")
    yield Row("Two workers, of which one is killed halfway", killed, two)
    released, its_figures = _validate(f"{RELEASE}, one worker", source, 1, released_command())
    require_same_work(expected, its_figures)
    yield Row("One worker", one, released, max_mebibytes=released.peak_bytes >> 20)
    shutil.rmtree(OUTPUT)
