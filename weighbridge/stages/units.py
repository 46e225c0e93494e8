"""Runs one unit of a job. This is all that a scheduler calls."""

from weighbridge.errors import NoCredentialsError, StorageError, TransientError
from weighbridge.inputs import reads_hub
from weighbridge.stages.calibrate import calibrate
from weighbridge.stages.check import check
from weighbridge.stages.convert import convert, store
from weighbridge.stages.destination import Destination
from weighbridge.stages.generate import generate
from weighbridge.stages.plan import plan
from weighbridge.stages.protocol import (
    ABANDON,
    PLAN,
    PUBLISH,
    JobContext,
    OnProgress,
    Results,
    UnitResult,
)
from weighbridge.stages.publish import publish, settle_published
from weighbridge.stages.state import CALIBRATE, CHECK, CONVERT, GENERATE, STORE, JobState
from weighbridge.storage.shared_answers import forget_answers
from weighbridge.versions import unknown_fields

_UNITS = {
    CALIBRATE: calibrate,
    CONVERT: convert,
    STORE: store,
    CHECK: check,
    GENERATE: generate,
    PUBLISH: publish,
}


def run_unit(
    job: JobContext, stage: str, index: int, results: Results, on_progress: OnProgress
) -> UnitResult:
    try:
        result = _run(job, stage, index, results, on_progress)
    except NoCredentialsError as error:
        if stage == PLAN:
            raise
        # `plan` found some, so their source, such as EC2's metadata service, has not answered.
        raise TransientError("storage_unavailable", error.message) from error
    except StorageError as error:
        if error.code == "not_found" and job.request.target and stage not in (PLAN, ABANDON):
            Destination(job).require_held()  # It names the cause, if the destination was deleted.
        raise
    if stage in (PUBLISH, ABANDON) and reads_hub(job.request):
        forget_answers(job.workspace)
    return result


def _run(
    job: JobContext, stage: str, index: int, results: Results, on_progress: OnProgress
) -> UnitResult:
    if stage == ABANDON:
        if outcome := settle_published(job):  # `publish` failed only after its last write.
            return outcome.model_dump(mode="json")
        if job.request.target:
            Destination(job).abandon()
        return {}
    if unknown := unknown_fields(job.request):
        # To pass over an option would give another model, or another verdict, than was asked for.
        raise TransientError(
            "version_mismatch",
            f"the request sets {', '.join(unknown)}, which this worker's release does not know; "
            "upgrade all workers",
        )
    if stage == PLAN:
        return plan(job)
    state = JobState.restore(job, results)
    if job.request.device == "gpu" and stage in (CONVERT, CHECK):
        from weighbridge.runner.devices import gpu_kernels

        with gpu_kernels():
            return _UNITS[stage](state, index, results, on_progress)
    return _UNITS[stage](state, index, results, on_progress)
