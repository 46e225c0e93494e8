"""These routes show an operator the workers and the metrics, which both come from the ledger."""

import math
from collections.abc import Iterator, Mapping
from typing import get_args

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.job import Fleet, StageName
from weighbridge.contract.report import Verdict
from weighbridge_service.api.inputs import TheBackend
from weighbridge_service.api.problems import problem_responses
from weighbridge_workers.ledger import Ledger
from weighbridge_workers.records import UNFINISHED_JOBS
from weighbridge_workers.transitions import STAGE_SECONDS_BOUNDS

router = APIRouter(tags=["operations"])

# The keys are the first parts of the counts' names, whose other parts are the labels' values.
_COUNTERS = {
    "jobs": ("jobs", "Jobs that have ended.", ["status", "verdict"]),
    "bytes": ("processed_bytes", "Source bytes that finished units covered.", ["stage"]),
    "unit_seconds": ("unit_seconds", "Time that finished units ran for.", ["stage"]),
    "published_bytes": ("published_bytes", "Bytes of published files.", []),
    "failures": ("unit_failures", "Attempts at a unit that failed.", ["code"]),
    "webhooks": ("webhook_attempts", "Calls of webhooks.", ["result"]),
}
_ENDINGS = [f"succeeded/{verdict}" for verdict in (*get_args(Verdict), "none")]
_ENDINGS += ["rejected/fail", "failed/none", "cancelled/none"]
# An operator may have to act on these failures. The others come from bad input.
_OPERATIONAL_FAILURES = (
    ErrorCode.ACCESS_DENIED,
    ErrorCode.DESTINATION_BUSY,
    ErrorCode.DESTINATION_NOT_EMPTY,
    ErrorCode.FILE_CHANGED,
    ErrorCode.HUB_UNAVAILABLE,
    ErrorCode.INTERNAL_ERROR,
    ErrorCode.INVALID_SETTING,
    ErrorCode.LEDGER_LOST,
    ErrorCode.NO_GPU,
    ErrorCode.NO_SPACE,
    ErrorCode.NOT_ALLOWED,
    ErrorCode.NOT_FOUND,
    ErrorCode.OUT_OF_GPU_MEMORY,
    ErrorCode.OUT_OF_MEMORY,
    ErrorCode.RUN_FAILED,
    ErrorCode.STORAGE_ERROR,
    ErrorCode.STORAGE_UNAVAILABLE,
    ErrorCode.UNIT_CRASHED,
    ErrorCode.UNIT_STALLED,
    ErrorCode.VERSION_MISMATCH,
    ErrorCode.WORKER_LOST,
)
# Prometheus sees no increase in a series whose first sample is already 1.
_INITIAL_COUNTS = dict.fromkeys(
    [
        *(f"jobs/{ending}" for ending in _ENDINGS),
        *(f"bytes/{stage}" for stage in StageName),
        *(f"unit_seconds/{stage}" for stage in StageName),
        *(f"stage_seconds/{stage}" for stage in StageName if stage != StageName.ABANDON),
        *(f"failures/{code}" for code in _OPERATIONAL_FAILURES),
        "published_bytes",
        "webhooks/delivered",
        "webhooks/failed",
    ],
    0.0,
)
_QUEUE_GAUGES = {
    "waiting": ("queue_depth", "Units that could start now."),
    "running": ("running_units", "Units that a worker holds."),
    "slots": ("worker_slots", "Slots of the live workers that serve the queue."),
}


@router.get("/workers", responses=problem_responses(503))
def list_workers(backend: TheBackend) -> Fleet:
    """The live workers with their units, and the depth of each queue."""
    return backend.ledger.roster.fleet()


@router.get("/metrics", response_class=PlainTextResponse, responses=problem_responses(503))
def get_metrics(backend: TheBackend) -> Response:
    """For Prometheus. Every API process reports the same figures, those of the whole service."""
    text = generate_latest(_LedgerMetrics(backend.ledger))
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


class _LedgerMetrics(Collector):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def collect(self) -> Iterator[Metric]:
        counts, queues = _INITIAL_COUNTS | self._ledger.store.counts(), self._ledger.roster.queues()
        unfinished = counts.get(UNFINISHED_JOBS, 0)
        yield GaugeMetricFamily("weighbridge_unfinished_jobs", "Queued or running.", unfinished)
        for field, (name, purpose) in _QUEUE_GAUGES.items():
            gauge = GaugeMetricFamily(f"weighbridge_{name}", purpose, labels=["queue"])
            for queue in queues:
                gauge.add_metric([queue.name], getattr(queue, field))
            yield gauge
        for kind, (name, purpose, labels) in _COUNTERS.items():
            counter = CounterMetricFamily(f"weighbridge_{name}", purpose, labels=labels)
            for values, amount in _of_kind(counts, kind):
                counter.add_metric(values, amount)
            yield counter
        yield _stage_times(counts)


def _of_kind(counts: Mapping[str, float], kind: str) -> list[tuple[list[str], float]]:
    split = [(name.split("/"), amount) for name, amount in sorted(counts.items())]
    return [(parts[1:], amount) for parts, amount in split if parts[0] == kind]


def _stage_times(counts: Mapping[str, float]) -> Metric:
    histogram = HistogramMetricFamily(
        "weighbridge_stage_seconds", "A stage's duration, waiting included.", labels=["stage"]
    )
    for (stage,), seconds in _of_kind(counts, "stage_seconds"):
        buckets, so_far = [], 0.0
        for bound in STAGE_SECONDS_BOUNDS:
            so_far += counts.get(f"stages/{stage}/{bound}", 0)
            buckets.append(("+Inf" if math.isinf(bound) else f"{bound:g}", so_far))
        histogram.add_metric([stage], buckets, seconds)
    return histogram
