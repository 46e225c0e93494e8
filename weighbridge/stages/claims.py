"""Reads the files in a destination that say which job holds it, and what it may have written.

The claim with the highest number counts. Claims are only ever created where none exists, so of
two jobs that race for the next number, one loses.
"""

import os
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple

import psutil
from pydantic import BaseModel, Field, ValidationError

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError, StorageError, TransientError
from weighbridge.contract.file_names import MANIFEST_NAME
from weighbridge.stages.protocol import ENDED_NAME, JobContext
from weighbridge.storage.allow import require_allowed
from weighbridge.storage.files import PRIVATE_FOLDER, Entry, Folder
from weighbridge.storage.locations import is_local, join, open_folder, split

_CLAIM_NAME = re.compile(rf"{re.escape(PRIVATE_FOLDER)}/claim-(\d+)\.json")

_Word = Annotated[str, Field(pattern=r"^[\w-]+$")]


class Claim(BaseModel):
    job_id: _Word
    owner: str | None
    files: list[str]
    seal: str
    """This file is written last. Claims are stored, so the field keeps its released name."""

    ended: bool = False
    receipts: str | None = None
    workspace: str | None = None
    writers: list[_Word] = []
    """These mark the job and those whose files it took over. The first release had none."""

    unmarked: list[str] = []
    """The job took these files over from a job of the first release."""

    uploads: list[str] | None = None
    """The job may have unfinished uploads under these names."""

    def known_by_name(self) -> set[str]:
        return set(self.unmarked if self.writers else self.files) - {self.seal}

    def upload_names(self) -> set[str]:
        if self.uploads is None:
            return {*self.files, *map(staged_name, self.files)}
        return set(self.uploads)


class NumberedClaim(NamedTuple):
    number: int
    claim: Claim


def staged_name(name: str) -> str:
    return f"{PRIVATE_FOLDER}/{name}.staged"


def claim_name(number: int) -> str:
    return f"{PRIVATE_FOLDER}/claim-{number}.json"


def running_name(job_id: str) -> str:
    """Names the empty file that a job deletes when it ends, which even a full disk allows."""
    return f"{PRIVATE_FOLDER}/{job_id}.running"


def this_process() -> str:
    process = psutil.Process()
    return f"{socket.gethostname()} {process.pid} {process.create_time()}"


def list_claims(folder: Folder) -> list[tuple[int, Entry]]:
    """Returns the claims' numbers and files, the lowest first."""
    entries = folder.list(PRIVATE_FOLDER).files
    return sorted((int(m[1]), e) for e in entries if (m := _CLAIM_NAME.fullmatch(e.name)))


def current_claim(folder: Folder) -> NumberedClaim | None:
    with suppress(StorageError):  # Its job may have ended between the listing and the read.
        return _read_highest_claim(folder)
    return _read_highest_claim(folder)


def _read_highest_claim(folder: Folder) -> NumberedClaim | None:
    if not (claims := list_claims(folder)):
        return None
    number, entry = claims[-1]
    content = folder.open(entry).read_all()
    try:
        return NumberedClaim(number, Claim.model_validate_json(content))
    except ValidationError:
        raise not_empty(folder, entry.name) from None


def is_running(claim: Claim, folder: Folder, asker: JobContext) -> bool:
    """Returns False on any sign that the claim's job has ended, as it may not have said so."""
    if claim.ended or (claim.writers and not folder.file(running_name(claim.job_id))):
        return False
    if claim.owner is None:
        return not _is_archived(claim, asker)
    if claim.workspace and claim.owner == this_process():
        return Path(claim.workspace).exists()
    return not _has_died(claim.owner)


def _is_archived(claim: Claim, asker: JobContext) -> bool:
    # The first release named only the receipts, `<workspaces>/<some job>/shards`.
    implied = claim.receipts and join(claim.receipts.rsplit("/", 2)[0], claim.job_id)
    if workspace := claim.workspace or implied:
        with suppress(RequestError, StorageError, TransientError):  # It may be another's store.
            require_allowed("workspace", workspace, asker.allow)
            return open_folder(workspace).file(ENDED_NAME) is not None
    return False


def _has_died(owner: str) -> bool:
    host, pid, started = owner.rsplit(" ", 2)
    if host != socket.gethostname():
        return False
    try:
        return abs(psutil.Process(int(pid)).create_time() - float(started)) > 2
    except psutil.NoSuchProcess:
        return True


def not_empty(folder: Folder, name: str) -> StorageError:
    return StorageError(
        ErrorCode.DESTINATION_NOT_EMPTY,
        f"destination: {folder.uri} already holds {name}, and nothing is ever overwritten; choose "
        "a new or empty folder",
    )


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
        held = current_claim(folder)
        if held and is_running(held.claim, folder, job):
            return ErrorCode.DESTINATION_BUSY, f"is being written by job {held.claim.job_id}"
        if folder.file(MANIFEST_NAME):
            return ErrorCode.DESTINATION_NOT_EMPTY, "holds a published result"
    return None
