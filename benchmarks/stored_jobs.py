"""Polling and listing through the API with 100,000 stored jobs against 100, on both stores.

Run from the checkout: python -m benchmarks.stored_jobs
"""

import argparse
import tempfile
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import httpx
import redis

from benchmarks.timing import best_seconds, processor_name
from tests import servers
from weighbridge.contract.job import Failure, Output, OutputFile
from weighbridge.contract.parsing import parse_request
from weighbridge.stages.protocol import JobContext, Outcome
from weighbridge_workers import transitions
from weighbridge_workers.records import Abort, first_id_at
from weighbridge_workers.stores.protocol import LedgerStore
from weighbridge_workers.stores.redis import RedisStore
from weighbridge_workers.stores.sqlite import SqliteStore

FEW = 100
_FILES = [OutputFile(name=f"model-{n}.safetensors", size=10**9, sha256="0" * 64) for n in range(8)]


def fill(store: LedgerStore, count: int) -> list[str]:
    """Half have succeeded. Only the oldest ten are `rare`, which a scan would have to look for."""
    ids, start = [], time.time() - count
    for number in range(count):
        labels = {"team": "ab"[number % 2], "batch": "rare" if number < 10 else "usual"}
        request = parse_request({"source": "/in", "target": {"format": "fp8"}, "labels": labels})
        ids.append(f"{first_id_at(start + number)}{number:08x}")
        context = JobContext(id=ids[-1], request=request, destination="/out", workspace="/work")
        change = transitions.submit(context, start + number)
        record = change.record
        if number % 4 < 2:
            output = Output(uri="/out", files=_FILES)
            record.outcome = Outcome(status="succeeded", verdict="pass", output=output, error=None)
        else:
            record.abort = Abort(status="failed", error=Failure(code="x", message=""), stage="plan")
        record.units = {}
        transitions.end_job(change)
        record.follow_ups = {}
        store.insert(change)
    return ids


def serve(stack: ExitStack, kind: str, count: int) -> tuple[httpx.Client, dict[str, str]]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    environment = {"WEIGHBRIDGE_STORE": str(folder / "store"), "WEIGHBRIDGE_REDIS_URL": ""}
    store: LedgerStore
    if kind == "Redis":
        url = environment["WEIGHBRIDGE_REDIS_URL"] = stack.enter_context(
            servers.redis_server(folder)
        )
        redis.Redis.from_url(url).config_set("appendonly", "no")  # Only reads are timed.
        store = RedisStore(url)
    else:
        (folder / "weighbridge-data" / "ledger").mkdir(parents=True)
        store = SqliteStore(folder / "weighbridge-data" / "ledger" / "ledger.sqlite")
        store._database.execute("PRAGMA synchronous = OFF")
    with closing(store):
        ids = fill(store, count)
    _, api = stack.enter_context(servers.service(folder, environment))
    return api, {
        "one job": f"/jobs/{ids[0]}",
        "first page": "/jobs",
        "last page": f"/jobs?cursor={ids[50]}",
        "by status": "/jobs?status=failed&limit=20",
        "by a status that none has": "/jobs?status=rejected",
        "by status and label": "/jobs?status=succeeded&label=team=a&limit=20",
        "by a usual and a rare label": "/jobs?label=team=a&label=batch=rare",
        "workers": "/workers",
        "metrics": "/metrics",
    }


def _get(api: httpx.Client, path: str) -> None:
    api.get(path).raise_for_status()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    many = parser.parse_args().jobs
    print(f"{processor_name()}\n| Store | Call | {FEW} jobs | {many:,} jobs | Ratio |")
    print("|---|---|--:|--:|--:|")
    for kind in ("SQLite", "Redis"):
        with ExitStack() as stack:
            services = {str(count): serve(stack, kind, count) for count in (FEW, many)}
            for call in services[str(FEW)][1]:
                rivals = {
                    n: partial(_get, api, paths[call]) for n, (api, paths) in services.items()
                }
                small, large = best_seconds(rivals, rounds=50).values()
                times = f"{small * 1e3:.2f} ms | {large * 1e3:.2f} ms"
                print(f"| {kind} | {call} | {times} | {large / small:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
