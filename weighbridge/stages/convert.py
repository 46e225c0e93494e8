"""Writes the weight files: each is uploaded by one unit, and then all are made visible."""

import hashlib
import json
from contextlib import suppress
from importlib.metadata import version
from typing import Any, NamedTuple

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import StorageError, WeighbridgeError
from weighbridge.contract.job import StageName
from weighbridge.stages import receipts, workspace
from weighbridge.stages.calibrate import Peaks, load_peaks
from weighbridge.stages.claims import staged_name
from weighbridge.stages.conversion import inputs_to_json
from weighbridge.stages.destination import Destination
from weighbridge.stages.protocol import OnProgress, Results, UnitResult
from weighbridge.stages.rounded import RoundedWeight, fetchers_of, load_rounded
from weighbridge.stages.shares import save_shares
from weighbridge.stages.state import JobState
from weighbridge.storage.files import UploadGoneError
from weighbridge.storage.locations import is_local
from weighbridge.storage.parallel import map_in_threads
from weighbridge.writing.engine import write_file


class _Calibration(NamedTuple):
    """This is all that the stages which ran the source model have decided for one file."""

    peaks: Peaks
    rounded: list[RoundedWeight]


def _calibration_of(state: JobState, index: int, results: Results) -> _Calibration:
    return _Calibration(load_peaks(state, index, results), load_rounded(state.job, results, index))


def convert(state: JobState, index: int, results: Results, on_progress: OnProgress) -> UnitResult:
    job = state.job
    Destination(job).require_held()
    calibration = _calibration_of(state, index, results)
    if job.receipts is None:
        return workspace.save(job, _write(state, index, calibration, on_progress))
    name, recipe = state.stored_name(state.summary.files[index].name), _recipe(state, calibration)
    if job.retry_of and (written := _take_over(state, index, recipe)):
        return workspace.save(job, written) | {"reused": True}
    written = _write(state, index, calibration, on_progress)
    receipts.write(job, index, {"name": name, "recipe": recipe, "written": written})
    return workspace.save(job, written)


def _recipe(state: JobState, calibration: _Calibration) -> str:
    """Hashes all that decides a shard's bytes: the pinned inputs, the plan, and any calibration."""
    planned = {"inputs": inputs_to_json(state.inputs), "fingerprint": state.fingerprint}
    earlier: dict[str, Any] = {StageName.PLAN: [planned]}
    if calibration.peaks:
        earlier[StageName.CALIBRATE] = calibration.peaks
    if calibration.rounded:
        earlier[StageName.ROUND] = [weight.sha256 for weight in calibration.rounded]
    text = json.dumps([version("weighbridge"), earlier], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _take_over(state: JobState, index: int, recipe: str) -> dict[str, Any] | None:
    """Returns an earlier job's result if its shard is the same and intact, or else makes room."""
    file = state.summary.files[index]
    name, receipt = state.stored_name(file.name), receipts.read(state.job, index)
    destination = Destination(state.job)
    if receipt.get("recipe") == recipe:
        with suppress(StorageError, UploadGoneError):  # The upload may have expired.
            destination.folder.commit(name, receipt["written"]["ticket"])
            stored = state.folder.file(name)
            if stored and stored.size == file.size:
                return dict(receipt["written"])
    destination.remove([file.name, staged_name(file.name)])
    return None


def _write(
    state: JobState, index: int, calibration: _Calibration, on_progress: OnProgress
) -> dict[str, Any]:
    summary, segments = state.summary, state.segments(index)
    file = summary.files[index]
    remote = any(stored.remote for stored in state.inputs["source"].files.values())
    source_bytes_per_byte = summary.source_bytes / summary.output_bytes

    def advance(size: int) -> None:
        on_progress(int(size * source_bytes_per_byte))

    with Destination(state.job).folder.upload(state.stored_name(file.name), file.size) as upload:
        rounded = fetchers_of(state.job, calibration.rounded)
        written = write_file(segments(), upload, remote, advance, calibration.peaks, rounded)
        if summary.level == "none":  # Otherwise the check flushes, and the disk works meanwhile.
            upload.flush()
        return {"ticket": upload.finish(), **vars(written)}


def commit_uploads(
    state: JobState, index: int, results: Results, on_progress: OnProgress
) -> UnitResult:
    """Commits the uploads of the attempts that the ledger accepted, and drops all others.

    A shard whose upload the server has dropped meanwhile is written again here. Last, the output
    is read back, and its tensors are divided among the units of the check.
    """
    destination = Destination(state.job)
    destination.require_held()
    names = [state.stored_name(file.name) for file in state.summary.files]

    def commit(numbered: tuple[int, dict[str, Any]]) -> tuple[int, str] | None:
        """Returns the number and the hash of a shard whose upload is gone."""
        number, written = numbered
        try:
            destination.folder.commit(names[number], written["ticket"])
        except UploadGoneError:
            return number, written["sha256"]
        on_progress(0)
        return None

    shards = enumerate(workspace.load_all(state.job, results[StageName.CONVERT]))
    gone = map_in_threads(commit, shards, remote=not is_local(state.job.destination))
    for number, sha256 in filter(None, gone):
        destination.require_held()
        written = _write(state, number, _calibration_of(state, number, results), on_progress)
        if written["sha256"] != sha256:
            raise WeighbridgeError(
                ErrorCode.VERSION_MISMATCH,
                f"{names[number]} came out differently when it was written again; run one version "
                "on all workers",
            )
        destination.folder.commit(names[number], written["ticket"])
    destination.folder.abort_uploads(set(names))
    return save_shares(state, results)
