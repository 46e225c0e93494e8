"""The service on real Redis, Celery workers and SeaweedFS, converting a Llama-shaped checkpoint.

Run from the checkout: python -m benchmarks.cluster {pollers,scaling,s3}
"""

import argparse
import asyncio
import os
import shutil
import ssl
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.checkpoints import llama_checkpoint
from benchmarks.machine import processor_name
from benchmarks.processes import WEIGHBRIDGE, WORK
from benchmarks.s3_job import s3_server_with
from tests import servers
from tests.faults.deployments import family
from tests.service.driving import finish, submit

POLLERS = 200


@contextmanager
def cluster(
    workers: int, program: Path = WEIGHBRIDGE, **settings: str
) -> Iterator[tuple[httpx.Client, list[int], Path]]:
    """Yields a client, the workers' process ids, and the folder that holds the store."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=WORK)))
        environment = {
            "WEIGHBRIDGE_REDIS_URL": stack.enter_context(servers.redis_server(folder)),
            "WEIGHBRIDGE_STORE": str(folder / "store"),
            "WEIGHBRIDGE_ALLOW": str(WORK),
            **settings,
        }
        started = [
            stack.enter_context(servers.worker(folder, environment, program=program))
            for _ in range(workers)
        ]
        _, api = stack.enter_context(servers.service(folder, environment, program=program))
        yield api, [process.pid for process in started], folder


def request(source: Path | str, **target: Any) -> dict[str, Any]:
    return {"source": str(source), "target": target, "validation": {"level": "weights"}}


def seconds_of(api: httpx.Client, job_id: str) -> float:
    job = finish(api, job_id, seconds=3600)
    if job["status"] != "succeeded":
        raise RuntimeError(job["error"])
    start, end = (datetime.fromisoformat(job[name]) for name in ("created_at", "finished_at"))
    return (end - start).total_seconds()


async def _poll(
    client: httpx.AsyncClient, path: str, wait: int, latencies: list[float], answers: Counter[str]
) -> None:
    while True:
        started = time.perf_counter()
        try:
            reply = await client.get(path, params={"wait": wait})
        except httpx.HTTPError as error:
            answers[type(error).__name__] += 1
            break
        if not wait:
            latencies.append(time.perf_counter() - started)
        job = reply.json() if reply.is_success else {}
        answers[job.get("status", f"HTTP {reply.status_code}")] += 1
        if job.get("finished_at", True):
            break
        await asyncio.sleep(0 if wait else 1)
    await client.aclose()


async def _poll_a_job(api: httpx.Client, source: Path) -> str:
    options = {"timeout": 90, "trust_env": False, "verify": ssl.create_default_context()}
    clients = [httpx.AsyncClient(base_url=api.base_url, **options) for _ in range(POLLERS)]
    job_id, latencies, answers = submit(api, request(source, format="nvfp4")), [], Counter()
    polls = (
        _poll(client, f"/jobs/{job_id}", 30 * (number % 2), latencies, answers)
        for number, client in enumerate(clients)
    )
    await asyncio.gather(*polls)
    cuts = statistics.quantiles(latencies, n=100, method="inclusive")
    return (
        f"{POLLERS} pollers during a job of {seconds_of(api, job_id):.1f} s were told "
        f"{dict(answers)}; median {cuts[49] * 1e3:.0f} ms, p99 {cuts[98] * 1e3:.0f} ms"
    )


def pollers(source: Path) -> None:
    """Half of them ask once a second, and half use `?wait=30`."""
    with cluster(1) as (api, _, _):
        print("Cluster:", asyncio.run(_poll_a_job(api, source)), flush=True)
    with cluster(0, WEIGHBRIDGE_REDIS_URL="") as (api, _, _):
        print("Embedded:", asyncio.run(_poll_a_job(api, source)))


def hold_to_cores(pids: list[int]) -> None:
    """Gives each worker a core of its own."""
    for core, pid in zip(sorted(os.sched_getaffinity(0)), pids, strict=False):
        for thread in [thread for process in family(pid) for thread in process.threads()]:
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, {core})


def scaling(source: Path) -> None:
    """NVFP4 with its search for scales. Each worker has one thread and is held to one core."""
    best = {}
    for workers in (1, 2):
        with cluster(workers, WEIGHBRIDGE_THREADS="1", OMP_NUM_THREADS="1") as (api, pids, folder):
            times = []
            for _ in range(3):
                hold_to_cores(pids)
                job = request(source, format="nvfp4", max_shard_size="70MB")
                times.append(seconds_of(api, submit(api, job)))
                shutil.rmtree(folder / "store" / "results")
            best[workers] = min(times)
            print(f"{workers} worker(s): {', '.join(f'{each:.1f} s' for each in times)}")
    print(f"Two workers are {best[1] / best[2]:.2f}x as fast as one")


def _print_rates(api: httpx.Client) -> None:
    families = text_string_to_metric_families(api.get("/metrics").text)
    totals = {(s.name, s.labels.get("stage")): s.value for f in families for s in f.samples}
    for stage in ("convert", "check"):
        size = totals["weighbridge_processed_bytes_total", stage]
        rate = size / totals["weighbridge_unit_seconds_total", stage]
        print(f"{stage}: {rate / 1e9:.3f} GB of source a second for one worker")


def _peak_mebibytes(pid: int) -> int:
    """The kernel's high-water mark. A sum of these counts shared libraries several times."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


def s3(source: Path) -> None:
    """FP8 from a bucket to a bucket, with the memory and disk writes of the worker's processes."""
    with s3_server_with(source) as settings:
        bucket = f"s3://{servers.BUCKET}"
        settings |= {"WEIGHBRIDGE_STORE": f"{bucket}/store", "WEIGHBRIDGE_ALLOW": bucket}
        with cluster(1, **settings, PYTHONDONTWRITEBYTECODE="1") as (api, (pid,), _):
            job_id = submit(api, request(f"{bucket}/source", format="fp8"))
            peaks, written = {}, {}
            while not api.get(f"/jobs/{job_id}", params={"wait": 0.5}).json()["finished_at"]:
                with suppress(psutil.Error, OSError):
                    for process in family(pid):
                        peaks[process.pid] = _peak_mebibytes(process.pid)
                        written[process.pid] = process.io_counters().write_bytes
            print(
                f"S3 to S3 in {seconds_of(api, job_id):.1f} s; "
                f"peak memory {sum(peaks.values())} MiB ({' + '.join(map(str, peaks.values()))}); "
                f"{sum(written.values()) / 1024:.0f} KiB written to disk, the log included"
            )
            _print_rates(api)


def main() -> None:
    benchmarks = {benchmark.__name__: benchmark for benchmark in (pollers, scaling, s3)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--layers", type=int, default=23, help="23 make 3.06 GB")
    arguments = parser.parse_args()
    print(processor_name())
    benchmarks[arguments.benchmark](llama_checkpoint(arguments.layers))


if __name__ == "__main__":
    main()
