"""Runs jobs in the calling process, with no ledger."""

import os
import tempfile
import uuid
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from weighbridge.checkpoint import Checkpoint
from weighbridge.contract.file_names import REPORT_NAME
from weighbridge.contract.job import Output, Plan, StageName
from weighbridge.contract.parsing import Location, request_from_arguments
from weighbridge.contract.report import RejectedError, Report
from weighbridge.contract.request import JobRequest
from weighbridge.formats.registry import read_checkpoint
from weighbridge.stages.claims import this_process
from weighbridge.stages.conversion import plan_request
from weighbridge.stages.protocol import JobContext, Outcome, Schedule, Stage, UnitResult
from weighbridge.stages.reference_cache import named_cache
from weighbridge.stages.units import run_unit
from weighbridge.storage.locations import with_absolute_paths
from weighbridge.storage.read_cache import ReadCache
from weighbridge.storage.retries import waiting_out_outages
from weighbridge.storage.snapshot import take_snapshot


@dataclass(frozen=True)
class Result:
    output: Output
    report: Report


def open_checkpoint(source: Location) -> Checkpoint:
    """Reads the headers of a checkpoint in any format. Its tensors read their rows on demand."""
    return waiting_out_outages(lambda: read_checkpoint(take_snapshot("source", os.fspath(source))))


def plan(source: Location, target: str | Mapping[str, Any], **fields: Any) -> Plan:
    """Returns what `convert` would do to each tensor, and each file's size, from headers alone."""
    return waiting_out_outages(partial(plan_request, _request(source, target, fields)))


def convert(
    source: Location, target: str | Mapping[str, Any], destination: Location, **fields: Any
) -> Result:
    """Converts, checks and publishes, or raises; a `RejectedError` carries the report.

    `target` is a format's name or a request's `target`, and `fields` are its other fields.
    """
    outcome, report = _run_job(_request(source, target, fields | {"destination": destination}))
    if outcome.output is None:
        raise RejectedError(outcome.error.message if outcome.error else "", report)
    return Result(outcome.output, report)


def validate(source: Location, reference: Location | None = None, **fields: Any) -> Report:
    """Checks anybody's checkpoint. The answer is the report's `verdict`; `fail` does not raise."""
    return _run_job(_request(source, None, fields | {"reference": reference}))[1]


def _request(source: Location, target: Any, fields: Mapping[str, Any]) -> JobRequest:
    return with_absolute_paths(request_from_arguments(source, target, fields))


def _run_job(request: JobRequest) -> tuple[Outcome, Report]:
    with tempfile.TemporaryDirectory(prefix="weighbridge-") as workspace:
        job = JobContext(
            id=uuid.uuid4().hex,
            request=request,
            destination=request.destination or workspace,
            workspace=workspace,
            owner=this_process(),
            reference_cache=named_cache(),
        )
        with closing(ReadCache()) as cache:
            outcome = _run_units(job, cache)
        return outcome, Report.model_validate_json(Path(workspace, REPORT_NAME).read_bytes())


def _run_units(job: JobContext, cache: ReadCache) -> Outcome:
    results: dict[str, list[UnitResult]] = {}

    def attempt(stage: str, index: int) -> UnitResult:
        return run_unit(job, stage, index, results, lambda done: None, cache)

    def run(stage: Stage) -> None:
        done = results[stage.name] = [{} for _ in stage.unit_bytes]
        for index in stage.order():
            done[index] = waiting_out_outages(partial(attempt, stage.name, index))

    try:
        run(Stage(name=StageName.PLAN, unit_bytes=[0]))
        for stage in Schedule.model_validate(results[StageName.PLAN][0]).stages:
            run(stage)
    except BaseException as error:
        try:
            published = attempt(StageName.ABANDON, 0)  # Any outage has been waited out already.
        except Exception as failure:
            error.add_note(f"The destination could not be cleared: {failure}")
        else:
            if published and isinstance(error, Exception):
                return Outcome.model_validate(published)
        raise
    return Outcome.model_validate(results[StageName.PUBLISH][0])
