"""Writes the weight files: each is uploaded by one unit, and then all are made visible."""

import hashlib
import json
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from weighbridge.engine import write_file
from weighbridge.errors import StorageError, WeighbridgeError
from weighbridge.parallel import Pool
from weighbridge.stages import receipts, workspace
from weighbridge.stages.calibrate import load_calibration
from weighbridge.stages.claims import staged_name
from weighbridge.stages.destination import Destination
from weighbridge.stages.protocol import OnProgress, Results, UnitResult
from weighbridge.stages.state import CONVERT, JobState
from weighbridge.storage.files import UploadGoneError
from weighbridge.storage.locations import is_local


def convert(state: JobState, index: int, results: Results, on_progress: OnProgress) -> UnitResult:
    job = state.job
    Destination(job).require_held()
    if job.receipts is None:
        return workspace.save(job, _write(state, index, results, on_progress))
    name = state.stored_name(state.conversion.blueprint.files[index].name)
    recipe = state.once(_recipe, results)
    if job.retry_of and (written := _take_over(state, index, recipe)):
        return workspace.save(job, written) | {"reused": True}
    written = _write(state, index, results, on_progress)
    receipts.write(job, index, {"name": name, "recipe": recipe, "written": written})
    return workspace.save(job, written)


def _recipe(state: JobState, results: Results) -> str:
    """All that decides a shard's bytes: the pinned inputs, the plan, and any calibration."""
    earlier = {stage: list(workspace.load_all(state.job, results[stage])) for stage in results}
    text = json.dumps([version("weighbridge"), earlier], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _take_over(state: JobState, index: int, recipe: str) -> dict[str, Any] | None:
    """What an earlier job wrote, if it is the same shard and still there. Otherwise makes room."""
    file = state.conversion.blueprint.files[index]
    name, receipt = state.stored_name(file.name), receipts.read(state.job, index)
    destination = Destination(state.job)
    if receipt.get("recipe") == recipe:
        try:
            destination.folder.commit(name, receipt["written"]["ticket"])
        except (StorageError, UploadGoneError):
            pass  # The upload has expired, or was cleared.
        else:
            stored = state.folder.file(name)
            if stored and stored.size == file.size:
                return dict(receipt["written"])
    destination.remove([file.name, staged_name(file.name)])
    return None


def _write(
    state: JobState, index: int, results: Results, on_progress: OnProgress
) -> dict[str, Any]:
    conversion = state.conversion
    file = conversion.blueprint.files[index]
    remote = any(stored.remote for stored in conversion.inputs["source"].files.values())
    source_bytes_per_byte = conversion.source.stored_bytes / conversion.output_bytes
    peaks = state.once(load_calibration, results).peaks
    upload = Destination(state.job).folder.upload(state.stored_name(file.name), file.size)
    try:
        written = write_file(
            file, upload, remote, lambda size: on_progress(int(size * source_bytes_per_byte)), peaks
        )
        if conversion.level == "none":  # Otherwise the check flushes, and the disk works meanwhile.
            upload.flush()
        ticket = upload.finish()
    except BaseException:
        upload.abort()
        raise
    return {"ticket": ticket, **asdict(written)}


def store(state: JobState, index: int, results: Results, on_progress: OnProgress) -> UnitResult:
    """Commits the uploads of the attempts that the ledger accepted, and drops all others.

    A shard whose upload the store has dropped meanwhile is written again here.
    """
    destination = Destination(state.job)
    destination.require_held()
    names = [state.stored_name(file.name) for file in state.conversion.blueprint.files]

    def commit(numbered: tuple[int, dict[str, Any]]) -> tuple[int, str] | None:
        """Returns the number and the hash of a shard whose upload is gone."""
        number, written = numbered
        try:
            destination.folder.commit(names[number], written["ticket"])
        except UploadGoneError:
            return number, written["sha256"]
        on_progress(0)
        return None

    with Pool(remote=not is_local(state.job.destination)) as pool:
        shards = enumerate(workspace.load_all(state.job, results[CONVERT]))
        gone = list(filter(None, pool.map(commit, shards)))
    for number, sha256 in gone:
        destination.require_held()
        written = _write(state, number, results, on_progress)
        if written["sha256"] != sha256:
            message = f"{names[number]} came out differently when it was written again"
            raise WeighbridgeError("version_mismatch", f"{message}; run one version on all workers")
        destination.folder.commit(names[number], written["ticket"])
    destination.folder.abort_uploads(set(names))
    return {}
