"""The service on real Redis, Celery workers and SeaweedFS, converting a Llama-shaped checkpoint.

Run from the checkout: python -m benchmarks.cluster {pollers,scaling,s3}
"""

import argparse
import asyncio
import os
import shutil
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
from benchmarks.processes import WORK
from benchmarks.timing import processor_name
from tests import servers
from tests.faults.deployments import family
from tests.service.driving import finish, submit

POLLERS = 200


@contextmanager
def cluster(workers: int, **settings: str) -> Iterator[tuple[httpx.Client, list[int], Path]]:
    """Yields a client, the workers' process ids, and the folder that holds the store."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=WORK)))
        environment = {
            "WEIGHBRIDGE_REDIS_URL": stack.enter_context(servers.redis_server(folder)),
            "WEIGHBRIDGE_STORE": str(folder / "store"),
            "WEIGHBRIDGE_ALLOW": str(WORK),
            **settings,
        }
        started = [stack.enter_context(servers.worker(folder, environment)) for _ in range(workers)]
        _, api = stack.enter_context(servers.service(folder, environment))
        yield api, [process.pid for process in started], folder


def request(source: Path | str, **target: Any) -> dict[str, Any]:
    return {"source": str(source), "target": target, "validation": {"level": "weights"}}


def seconds_of(api: httpx.Client, job_id: str) -> float:
    job = finish(api, job_id, seconds=3600)
    if job["status"] != "succeeded":
        raise RuntimeError(job["error"])
    start, end = (datetime.fromisoformat(job[name]) for name in ("created_at", "finished_at"))
    return (end - start).total_seconds()


async def _poll(url: str, waits: bool, latencies: list[float], answers: Counter[str]) -> None:
    # Plain HTTP has no use for certificates, and loading them 200 times would outlast the job.
    async with httpx.AsyncClient(timeout=60, trust_env=False, verify=False) as client:
        while True:
            started = time.perf_counter()
            try:
                reply = await client.get(url, params={"wait": 30 if waits else 0})
            except httpx.HTTPError as error:
                answers[type(error).__name__] += 1
                return
            answers[str(reply.status_code)] += 1
            if not waits:
                latencies.append(time.perf_counter() - started)
            if not reply.is_success or reply.json()["finished_at"]:
                return
            await asyncio.sleep(0 if waits else 1)


def pollers(source: Path) -> None:
    """Half of them ask once a second, and half use `?wait=30`."""

    async def poll_all(url: str, latencies: list[float], answers: Counter[str]) -> None:
        await asyncio.gather(*(_poll(url, n % 2 == 0, latencies, answers) for n in range(POLLERS)))

    for mode, workers, settings in [
        ("cluster", 1, {}),
        ("embedded", 0, {"WEIGHBRIDGE_REDIS_URL": ""}),
    ]:
        with cluster(workers, **settings) as (api, _, _):
            job_id, latencies, answers = submit(api, request(source, format="fp8")), [], Counter()
            asyncio.run(poll_all(str(api.base_url.join(f"/jobs/{job_id}")), latencies, answers))
            cuts = statistics.quantiles(latencies, n=100, method="inclusive")
            print(
                f"{mode}: {POLLERS} pollers during a job of {seconds_of(api, job_id):.1f} s got "
                f"{dict(answers)}; median {cuts[49] * 1e3:.0f} ms, p99 {cuts[98] * 1e3:.0f} ms"
            )


def scaling(source: Path) -> None:
    """NVFP4 with its search for scales. Each worker has one thread and is held to one core."""
    best, cores = {}, sorted(os.sched_getaffinity(0))
    for workers in (1, 2):
        with cluster(workers, WEIGHBRIDGE_THREADS="1", OMP_NUM_THREADS="1") as (api, pids, folder):
            times = []
            for _ in range(3):
                for core, pid in zip(cores, pids, strict=False):
                    for thread in [t for process in family(pid) for t in process.threads()]:
                        with suppress(ProcessLookupError):
                            os.sched_setaffinity(thread.id, {core})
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


def s3(source: Path) -> None:
    """FP8 from a bucket to a bucket, with the memory and disk writes of the worker's processes."""
    with tempfile.TemporaryDirectory(dir=WORK) as data, servers.s3_server(Path(data)) as settings:
        bucket, client = f"s3://{servers.BUCKET}", servers.s3_client(settings, attempts=10)
        for file in source.iterdir():
            client.upload_file(str(file), servers.BUCKET, f"source/{file.name}")
        settings |= {"WEIGHBRIDGE_STORE": f"{bucket}/store", "WEIGHBRIDGE_ALLOW": bucket}
        with cluster(1, **settings, PYTHONDONTWRITEBYTECODE="1") as (api, (pid,), _):
            job_id, peak, written = submit(api, request(f"{bucket}/source", format="fp8")), 0, {}
            while not api.get(f"/jobs/{job_id}").json()["finished_at"]:
                with suppress(psutil.Error):
                    processes = family(pid)
                    written |= {p.pid: p.io_counters().write_bytes for p in processes}
                    for _ in range(10):
                        peak = max(peak, sum(p.memory_info().rss for p in processes))
                        time.sleep(0.02)
            print(
                f"S3 to S3 in {seconds_of(api, job_id):.1f} s; peak memory {peak / 2**20:.0f} MiB; "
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
