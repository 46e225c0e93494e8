"""Writes the weight files: each is uploaded by one unit, and then all are made visible."""

import hashlib
import json
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from weighbridge.engine import write_file
from weighbridge.errors import StorageError
from weighbridge.parallel import Pool
from weighbridge.stages import receipts, workspace
from weighbridge.stages.calibrate import load_calibration
from weighbridge.stages.destination import Destination, staged_name
from weighbridge.stages.protocol import OnProgress, Results, UnitResult
from weighbridge.stages.state import CONVERT, JobState
from weighbridge.storage.locations import is_local


def convert(state: JobState, index: int, results: Results, on_progress: OnProgress) -> UnitResult:
    job = state.job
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
    if receipt.get("recipe") == recipe:
        try:
            state.folder.commit(name, receipt["written"]["ticket"])
        except StorageError:
            pass  # The upload has expired, or was cleared.
        else:
            stored = state.folder.file(name)
            if stored and stored.size == file.size:
                return dict(receipt["written"])
    Destination(state.job).require_held()
    for stale in (file.name, staged_name(file.name)):
        state.folder.delete(stale)
    return None


def _write(
    state: JobState, index: int, results: Results, on_progress: OnProgress
) -> dict[str, Any]:
    conversion = state.conversion
    file = conversion.blueprint.files[index]
    remote = any(stored.remote for stored in conversion.inputs["source"].files.values())
    source_bytes_per_byte = conversion.source.stored_bytes / conversion.output_bytes
    peaks = state.once(load_calibration, results).peaks
    upload = state.folder.upload(state.stored_name(file.name), file.size)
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
    """Commits the uploads of the attempts that the ledger accepted, and drops all others."""
    Destination(state.job).require_held()
    names = [state.stored_name(file.name) for file in state.conversion.blueprint.files]
    tickets = (written["ticket"] for written in workspace.load_all(state.job, results[CONVERT]))
    with Pool(remote=not is_local(state.job.destination)) as pool:
        for _ in pool.map(
            lambda pair: state.folder.commit(*pair), zip(names, tickets, strict=True)
        ):
            on_progress(0)
    state.folder.abort_uploads(set(names))
    return {}
