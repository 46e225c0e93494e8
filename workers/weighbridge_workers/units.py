"""Runs a unit for the ledger: the library's unit, once the store agrees that it is still due."""

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import StorageError, WeighbridgeError
from weighbridge.stages import units
from weighbridge.stages.protocol import ENDED_NAME, JobContext, OnProgress, Results, UnitResult
from weighbridge.storage.locations import open_folder


def run_unit(
    job: JobContext, stage: str, index: int, results: Results, on_progress: OnProgress
) -> UnitResult:
    if _has_ended(job):
        raise WeighbridgeError(
            ErrorCode.ENDED_BEFORE, "the job has ended, and the ledger has lost its end"
        )
    return units.run_unit(job, stage, index, results, on_progress)


def _has_ended(job: JobContext) -> bool:
    try:
        return open_folder(job.workspace).file(ENDED_NAME) is not None
    except StorageError:
        return False  # A unit that needs the workspace reports this itself.
