"""Keeps a destination out of another job's destination."""

import os
from contextlib import suppress

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import StorageError
from weighbridge.contract.file_names import MANIFEST_NAME
from weighbridge.stages.claims import is_running, read_holder
from weighbridge.stages.protocol import JobContext
from weighbridge.storage.locations import is_local, open_folder, split


def refuse_nesting(job: JobContext) -> None:
    """Raises if a folder above is in use or published. One below leaves this one not empty."""
    location = os.path.realpath(job.destination) if is_local(job.destination) else job.destination
    while parts := split(location):
        location = parts[0]
        if found := _use_of(location, job):
            code, use = found
            message = f"destination: {job.destination} lies inside {location}, which {use}"
            raise StorageError(code, f"{message}; choose a folder outside it")


def _use_of(location: str, job: JobContext) -> tuple[ErrorCode, str] | None:
    folder = open_folder(location)
    with suppress(StorageError):  # Our rights may end below it.
        held = read_holder(folder)
        if held and is_running(held.claim, folder, job):
            return ErrorCode.DESTINATION_BUSY, f"is being written by job {held.claim.job_id}"
        if folder.file(MANIFEST_NAME):
            return ErrorCode.DESTINATION_NOT_EMPTY, "holds a published result"
    return None
