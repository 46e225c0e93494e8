"""Runs one unit of a job. This is all that a scheduler calls."""

import gc
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import NoCredentialsError, StorageError, TransientError
from weighbridge.contract.job import StageName
from weighbridge.contract.versions import unknown_fields
from weighbridge.stages.calibrate import calibrate
from weighbridge.stages.check import check
from weighbridge.stages.convert import commit_uploads, convert
from weighbridge.stages.destination import Destination
from weighbridge.stages.generate import generate
from weighbridge.stages.lanes import clear_states
from weighbridge.stages.plan import plan
from weighbridge.stages.protocol import MODEL_STAGES, JobContext, OnProgress, Results, UnitResult
from weighbridge.stages.publish import publish, settle_published
from weighbridge.stages.round import round_unit
from weighbridge.stages.state import JobState
from weighbridge.storage.read_cache import ReadCache
from weighbridge.storage.shared_answers import forget_answers

_OBJECTS_PER_COLLECTION = 200_000
_UNITS = {
    StageName.CALIBRATE: calibrate,
    StageName.ROUND: round_unit,
    StageName.CONVERT: convert,
    StageName.STORE: commit_uploads,
    StageName.CHECK: check,
    StageName.GENERATE: generate,
    StageName.PUBLISH: publish,
}


def run_unit(
    job: JobContext,
    stage: str,
    index: int,
    results: Results,
    on_progress: OnProgress,
    cache: ReadCache | None = None,
) -> UnitResult:
    """Units that are given one `cache` share their remote reads. Otherwise each has its own."""
    try:
        with nullcontext(cache) if cache else closing(ReadCache()) as reads:
            result = _run(job, stage, index, results, on_progress, reads)
    except NoCredentialsError as error:
        if stage == StageName.PLAN:
            raise
        # `plan` found some, so their source, such as EC2's metadata service, has not answered.
        raise TransientError(ErrorCode.STORAGE_UNAVAILABLE, error.message) from error
    except StorageError as error:
        holds_destination = job.request.target and stage not in (StageName.PLAN, StageName.ABANDON)
        if holds_destination and error.code == ErrorCode.NOT_FOUND:
            Destination(job).require_held()  # It names the cause, if the destination was deleted.
        raise
    if stage in (StageName.PUBLISH, StageName.ABANDON):
        clear_states(job, results)
        if any(uri.startswith("hf://") for uri in job.request.locations().values()):
            forget_answers(job.workspace)
    return result


def _run(
    job: JobContext,
    stage: str,
    index: int,
    results: Results,
    on_progress: OnProgress,
    cache: ReadCache,
) -> UnitResult:
    if stage == StageName.ABANDON:
        if outcome := settle_published(job):  # `publish` failed only after its last write.
            return outcome.model_dump(mode="json")
        if job.request.target:
            Destination(job).abandon()
        return {}
    if unknown := unknown_fields(job.request):
        # To pass over an option would give another model, or another verdict, than was asked for.
        raise TransientError(
            ErrorCode.VERSION_MISMATCH,
            f"the request sets {', '.join(unknown)}, which this worker's release does not know; "
            "upgrade all workers",
        )
    if stage == StageName.PLAN:
        return plan(job)
    state = JobState.restore(job, results, cache)
    work = partial(_UNITS[StageName(stage)], state, index, results, on_progress)
    if job.request.device == "gpu" and stage in (StageName.CONVERT, StageName.CHECK):
        from weighbridge.runner.devices import gpu_kernels

        with gpu_kernels():
            return work()
    with _collecting_seldom() if stage in MODEL_STAGES else nullcontext():
        return work()


def load_torch() -> None:
    """Imports what a model's unit would, so that a scheduler can have that done beforehand."""
    with _collecting_seldom():
        import weighbridge.quality.model_run  # noqa: F401


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Python would spend a third of the time of importing torch and transformers on collections."""
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        if usual[0] != _OBJECTS_PER_COLLECTION:  # Otherwise another thread's job restores it.
            gc.set_threshold(*usual)
