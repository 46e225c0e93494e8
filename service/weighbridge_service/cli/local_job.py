"""Runs one job with no server, with the service's ledger and supervisor on a private database."""

import argparse
import hashlib
import json
import logging
import signal
import sys
import timeit
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError, WeighbridgeError
from weighbridge.contract.file_names import REPORT_NAME
from weighbridge.contract.job import Job, StageName
from weighbridge.contract.request import JobRequest
from weighbridge.stages.claims import this_process
from weighbridge.stages.protocol import JobContext
from weighbridge.storage.locations import is_local, join, open_folder
from weighbridge_kernels.cpu import thread_count
from weighbridge_service.admission import Admission
from weighbridge_service.cli.outcome import STATUSES_WITH_REPORT, show_outcome
from weighbridge_service.cli.progress import ProgressLine
from weighbridge_service.cli.terminal import ExitStatus
from weighbridge_service.settings import DEFAULT_DATA_FOLDER, JobSettings
from weighbridge_service.text import printable
from weighbridge_workers.ledger import Ledger
from weighbridge_workers.scratch import scratch_folder
from weighbridge_workers.slots import LocalSlots
from weighbridge_workers.stores.sqlite import SqliteStore
from weighbridge_workers.transitions import JobStateError
from weighbridge_workers.unit_process import UnitProcess

_REFRESH_SECONDS = 0.2
_LONG_JOB_SECONDS = 5
_LONG_HASH_SECONDS = 1.5


def run_and_show(request: JobRequest, arguments: argparse.Namespace) -> ExitStatus:
    if request.webhook:
        message = "webhook: only `weighbridge serve` calls webhooks; submit the job, or drop it"
        raise RequestError(ErrorCode.INVALID_REQUEST, message)
    settings = JobSettings.read(data_folder=DEFAULT_DATA_FOLDER)
    context = Admission(settings.result_store, allow=None, allows_retries=False).admit(request)
    logging.getLogger("weighbridge_workers").setLevel(logging.ERROR)  # The summary has the cause.
    # The workspace is temporary too, so a job with a destination leaves nothing anywhere else.
    with scratch_folder() as workspace:
        fields: dict[str, str | None] = {"workspace": workspace, "owner": this_process()}
        if not settings.named_store and (request.destination or not request.target):
            fields["reference_cache"] = None
        private = context.model_copy(update=fields)
        job = _run(private, arguments.unit_process, settings.stall_seconds)
        report = (
            Path(workspace, REPORT_NAME).read_bytes()
            if job.status in STATUSES_WITH_REPORT
            else None
        )

    status = show_outcome(job, json.loads(report) if report else None, arguments)
    if report and job.status == "rejected" and not (arguments.json or arguments.report):
        _keep_report(report, context.workspace)
    return status


def _run(context: JobContext, process: UnitProcess, stall_seconds: float) -> Job:
    progress, has_one_slot = ProgressLine(), True
    spare = UnitProcess() if thread_count() > 1 else None
    with (
        _noting_interrupts() as interrupts,
        closing(SqliteStore()) as store,
        LocalSlots(store, [process], stall_seconds, spare=spare) as slots,
    ):
        slots.ledger.submit(context)
        while not (job := slots.wait(context.id, _REFRESH_SECONDS)).finished_at:
            progress.show(job)
            is_long = progress.seconds_left > _LONG_JOB_SECONDS or _hashes_for_long(job)
            if has_one_slot and _gains_from_second_slot(context, slots.ledger, is_long):
                slots.add(UnitProcess())
                has_one_slot = False
            if interrupts:
                interrupts.clear()
                progress.clear()
                try:
                    slots.ledger.cancel(context.id)
                    print("cancelling; interrupt again to leave at once", file=sys.stderr)
                except JobStateError as error:
                    print(f"not cancelled: {error}", file=sys.stderr)
    progress.clear()
    return job


def _gains_from_second_slot(context: JobContext, ledger: Ledger, is_long: bool) -> bool:
    """Tells whether two shards would go faster at once, as each is hashed on one core.

    This is asked as the job runs, so that a short job starts no second process. Remote files
    are bound by the network and hold large buffers, and a GPU is busy with one shard.
    """
    places = [context.destination, *context.request.locations().values()]
    if context.request.device == "gpu" or not all(map(is_local, places)):
        return False
    if not any(queue.running and queue.waiting for queue in ledger.roster.queues()):
        return False
    # On two cores, starting a process takes one of them from the job for half a second.
    return thread_count() > (1 if is_long else 2)


def _hashes_for_long(job: Job) -> bool:
    """Tells, before the job's own rate can, whether one core's SHA-256 would set its pace."""
    output_bytes = job.progress.total_bytes / 4  # The source counts twice, and is about halved.
    is_converting = job.progress.stage == StageName.CONVERT
    return is_converting and output_bytes * _seconds_to_hash_a_byte() > _LONG_HASH_SECONDS


@cache
def _seconds_to_hash_a_byte() -> float:
    """Measures it, as a CPU without SHA instructions takes three to ten times as long."""
    sample = bytes(1 << 16)
    return min(timeit.repeat(lambda: hashlib.sha256(sample), number=1)) / len(sample)


@contextmanager
def _noting_interrupts() -> Iterator[list[int]]:
    """Notes the first Ctrl-C or SIGTERM. A second raises `KeyboardInterrupt`."""
    interrupts: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM)

    def note(received: int, _: object) -> None:
        interrupts.append(received)
        for number in numbers:
            signal.signal(number, signal.default_int_handler)

    handlers = {number: signal.signal(number, note) for number in numbers}
    try:
        yield interrupts
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _keep_report(report: bytes, folder: str) -> None:
    """Keeps a rejected job's report, as nothing is published and the summary omits tensors."""
    try:
        open_folder(folder).put(REPORT_NAME, report)
        print(f"The full report is {printable(join(folder, REPORT_NAME))}")
    except WeighbridgeError as error:
        print(f"the full report was not kept: {printable(error.message)}", file=sys.stderr)
