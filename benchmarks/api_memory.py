"""The API's peak memory under 16 plans of 90,000 tensors at once, and under 50 stalled downloads.

Run from the checkout: python -m benchmarks.api_memory

It counts the `serve` process with all its descendants. In embedded mode those include the two idle
unit processes. Resident sets count a shared library once for each process; proportional sets
count it once in all, as a container's limit does.
"""

import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import httpx
import psutil

from benchmarks.machine import processor_name
from benchmarks.processes import MAX_MEBIBYTES
from tests import servers
from tests.formats.header_only import write_deepseek_v3
from tests.models import write_llama
from tests.service.driving import finish, fp8, submit

PLANS, DOWNLOADS = 16, 50
_FILE_BYTES = 200 << 20
_STALL_SECONDS = 10


def plan_at_once(api: httpx.Client, source: Path) -> None:
    def plan(number: int) -> None:
        request = {"source": str(source), "target": {"format": "nvfp4"}, "labels": {"n": number}}
        api.post("/plans", json=request, timeout=3600).raise_for_status()

    with ThreadPoolExecutor(PLANS) as pool:
        list(pool.map(plan, range(PLANS)))


def stall_downloads(api: httpx.Client, job_id: str, read_bytes: int) -> None:
    """Has each client take `read_bytes` as fast as it can, and then nothing more."""

    def begin(client: socket.socket) -> None:
        client.sendall(f"GET /jobs/{job_id}/files/large.dat HTTP/1.0\r\n\r\n".encode())
        reply = client.makefile("rb")
        if b" 200 " not in reply.readline() or len(reply.read(read_bytes)) < read_bytes:
            raise RuntimeError("a download failed")

    with ExitStack() as stack, ThreadPoolExecutor(DOWNLOADS) as pool:
        address = api.base_url.host, api.base_url.port
        clients = [stack.enter_context(socket.create_connection(address)) for _ in range(DOWNLOADS)]
        list(pool.map(begin, clients))
        time.sleep(_STALL_SECONDS)


def peaks(process: psutil.Process, load: Callable[[], None]) -> tuple[float, float, float]:
    """Returns the peaks in MiB: of `serve` alone, and of all resident and proportional sets."""
    samples = []
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(load)
        while not running.done():
            sizes = []
            for member in [process, *process.children(recursive=True)]:
                with suppress(psutil.Error):
                    sizes.append(member.memory_full_info())
            samples.append((sizes[0].rss, sum(s.rss for s in sizes), sum(s.pss for s in sizes)))
            time.sleep(0.05)
        running.result()
    alone, resident, proportional = (max(column) / 2**20 for column in zip(*samples, strict=True))
    return alone, resident, proportional


def measure(mode: str, folder: Path, environment: dict[str, str]) -> Iterator[float]:
    """Prints a row for each load, each on an API of its own, and yields its proportional set."""
    with ExitStack() as stack:
        _, api = stack.enter_context(servers.service(folder, environment))
        if "WEIGHBRIDGE_REDIS_URL" in environment:
            stack.enter_context(servers.worker(folder, environment, "--queues", "cpu"))
        job_id = finish(api, submit(api, fp8(folder / "small")), seconds=600)["id"]
    loads = {
        f"{PLANS} plans": partial(plan_at_once, source=folder / "large"),
        f"{DOWNLOADS} downloads that never read": partial(
            stall_downloads, job_id=job_id, read_bytes=0
        ),
        f"{DOWNLOADS} that stall after 20 MiB": partial(
            stall_downloads, job_id=job_id, read_bytes=20 << 20
        ),
    }
    for name, load in loads.items():
        with servers.service(folder, environment) as (process, api):
            started = time.monotonic()
            sizes = peaks(psutil.Process(process.pid), partial(load, api))
            cells = [mode, name, *(f"{size:.0f} MiB" for size in sizes)]
            print(f"| {' | '.join(cells)} | {time.monotonic() - started:.0f} s |", flush=True)
            yield sizes[-1]


def main() -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        tensors = write_deepseek_v3(folder / "large", layers=59, shards=163)
        (write_llama(folder / "small") / "large.dat").write_bytes(os.urandom(_FILE_BYTES))
        print(f"{processor_name()}; the plans have {tensors} tensors")
        print("| Mode | Load | `serve` alone | All, resident | All, proportional | Time |")
        print("|---|---|--:|--:|--:|--:|")
        allow = {"WEIGHBRIDGE_ALLOW": str(folder)}
        sizes = list(measure("Embedded, a folder", folder, allow))
        (folder / "s3").mkdir()
        cluster = stack.enter_context(servers.s3_server(folder / "s3")) | {
            "WEIGHBRIDGE_REDIS_URL": stack.enter_context(servers.redis_server(folder)),
            "WEIGHBRIDGE_STORE": f"s3://{servers.BUCKET}/store",
        }
        sizes += measure("Cluster, S3", folder, allow | cluster)
    if max(sizes) > MAX_MEBIBYTES:
        sys.exit(f"The API took more than {MAX_MEBIBYTES} MiB.")


if __name__ == "__main__":
    main()
