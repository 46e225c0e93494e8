"""Pins all that a request reads."""

from collections.abc import Mapping, Sequence
from typing import Any

from weighbridge.contract.request import JobRequest
from weighbridge.storage.files import File
from weighbridge.storage.locations import require_text
from weighbridge.storage.parallel import map_in_threads
from weighbridge.storage.snapshot import Snapshot, take_snapshot

Inputs = Mapping[str, Snapshot]
"""Inputs map each of the request's fields that names a location to its snapshot."""


def pin_inputs(
    request: JobRequest, allow: Sequence[str] | None, workspace: str | None = None
) -> Inputs:
    return {
        field: take_snapshot(field, location, allow, workspace)
        for field, location in request.locations().items()
        if field != "destination"
    }


def require_copyable(source: Snapshot, side_files: Mapping[str, File]) -> None:
    """Raises now for a file that would otherwise stop the job as it publishes."""
    # The manifest lists all of a folder's files, or else those that were taken.
    for file in [*side_files.values(), *(() if source.named else source.files.values())]:
        require_text("source", file.uri)
    remote = any(file.remote for file in side_files.values())
    map_in_threads(lambda file: file.require_readable(), side_files.values(), remote)


def pinned_files(inputs: Inputs) -> dict[str, File]:
    """Returns every file of the inputs, under a key that is the same in all processes."""
    return {
        f"{field}/{name}": file
        for field, snapshot in inputs.items()
        for name, file in snapshot.files.items()
    }


def inputs_to_json(inputs: Inputs) -> dict[str, Any]:
    return {field: snapshot.to_json() for field, snapshot in inputs.items()}
