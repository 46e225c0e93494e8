"""Writes the weight files: each is uploaded by one unit, and then all are made visible."""

from dataclasses import asdict

from weighbridge.engine import write_file
from weighbridge.stages import workspace
from weighbridge.stages.destination import Destination
from weighbridge.stages.protocol import OnProgress, Results, UnitResult
from weighbridge.stages.state import CONVERT, JobState


def convert(state: JobState, index: int, results: Results, on_progress: OnProgress) -> UnitResult:
    conversion = state.conversion
    file = conversion.blueprint.files[index]
    remote = any(stored.remote for stored in conversion.inputs["source"].files.values())
    source_bytes_per_byte = conversion.source.stored_bytes / conversion.output_bytes
    upload = state.folder.upload(state.stored_name(file.name), file.size)
    try:
        written = write_file(
            file, upload, remote, lambda size: on_progress(int(size * source_bytes_per_byte))
        )
        ticket = upload.finish()
    except BaseException:
        upload.abort()
        raise
    return workspace.save(state.job, {"ticket": ticket, **asdict(written)})


def store(state: JobState, index: int, results: Results, on_progress: OnProgress) -> UnitResult:
    """Commits the uploads of the attempts that the ledger accepted, and drops all others."""
    Destination(state.job).require_held()
    names = [state.stored_name(file.name) for file in state.conversion.blueprint.files]
    for name, written in zip(names, workspace.load_all(state.job, results[CONVERT]), strict=True):
        state.folder.commit(name, written["ticket"])
    state.folder.abort_uploads(set(names))
    return {}
