"""Gives a destination to one job at a time, and clears it of an ended job's unpublished files.

A job holds the destination while its claim has the highest number. Claims are only ever created
where none exists, so of two jobs that race for the next number, one loses.
"""

import re
import socket
from collections.abc import Collection
from dataclasses import dataclass

from pydantic import BaseModel, ValidationError

from weighbridge.errors import StorageError
from weighbridge.stages import receipts
from weighbridge.stages.protocol import JobContext
from weighbridge.storage.files import PRIVATE_FOLDER, Entry, Folder
from weighbridge.storage.locations import open_folder

_CLAIM_NAME = re.compile(rf"{re.escape(PRIVATE_FOLDER)}/claim-(\d+)\.json")
_LITTER = {".DS_Store", ".gitkeep", "lost+found", "Thumbs.db"}


class _Claim(BaseModel):
    job_id: str
    owner: str | None
    files: list[str]
    seal: str
    ended: bool = False
    receipts: str | None = None


@dataclass(frozen=True)
class _Held:
    number: int
    claim: _Claim


def this_process() -> str:
    import psutil

    process = psutil.Process()
    return f"{socket.gethostname()} {process.pid} {process.create_time()}"


def staged_name(name: str) -> str:
    return f"{PRIVATE_FOLDER}/{name}.staged"


def _has_died(owner: str | None) -> bool:
    host, pid, started = (owner or "- 0 0").rsplit(" ", 2)
    if host != socket.gethostname():
        return False
    import psutil

    try:
        return abs(psutil.Process(int(pid)).create_time() - float(started)) > 2
    except psutil.NoSuchProcess:
        return True


def _claim_name(number: int) -> str:
    return f"{PRIVATE_FOLDER}/claim-{number}.json"


class Destination:
    def __init__(self, job: JobContext) -> None:
        self._job = job
        self.folder: Folder = open_folder(job.destination)

    def claim(self, files: list[str], seal: str) -> None:
        self.folder.probe()
        earlier = self._holder()
        leftovers = self._leftovers(earlier)
        self._require_empty(but=leftovers)
        number = earlier.number + 1 if earlier else 1
        # The claim lists the leftovers too, in case this job dies before it has cleared them.
        claim = _Claim(
            job_id=self._job.id,
            owner=self._job.owner,
            files=list(dict.fromkeys([*files, *leftovers])),
            seal=seal,
            receipts=self._job.receipts,
        )
        # Its answer is no guide: a request that is repeated after a lost reply loses to itself.
        self.folder.create(_claim_name(number), claim.model_dump_json().encode())
        self.require_held()
        try:
            # Another job may have come, published and gone since the first look.
            self._require_empty(but=[name for name in leftovers if name != seal])
        except StorageError:
            self._drop_claims()
            raise
        resumes = self._job.retry_of and earlier and earlier.claim.receipts == self._job.receipts
        finished = receipts.shard_names(self._job) if resumes else set()
        self._clear(leftovers, but=finished & {*files, *map(staged_name, files)})

    def require_held(self) -> None:
        if not self._ours():
            raise self._busy("another job")

    def end(self) -> None:
        """Leaves the unpublished files for a look, and for the next job to clear."""
        if held := self._ours():
            ended = held.claim.model_copy(update={"ended": True})
            self.folder.put(_claim_name(held.number), ended.model_dump_json().encode())

    def release(self) -> None:
        """Drops the claim of a job that has published."""
        if held := self._ours():
            self.folder.abort_uploads({*held.claim.files, *map(staged_name, held.claim.files)})
            self._drop_claims()

    def abandon(self) -> None:
        """Clears the destination of a job that has not published, and frees it for another."""
        if held := self._ours():
            finished = receipts.shard_names(self._job) if self._job.keeps_shards else set()
            self._clear([held.claim.seal, *held.claim.files], but=finished)
            if finished:
                self.end()
            else:
                self._drop_claims()

    def expire(self) -> None:
        """Clears what an ended job left, unless someone has since made it loadable."""
        held = self._ours()
        if held and not self.folder.file(held.claim.seal):
            self._clear(held.claim.files)
            self._drop_claims()

    def _claims(self) -> list[tuple[int, Entry]]:
        """In the order of their numbers."""
        entries = self.folder.list(PRIVATE_FOLDER).files
        return sorted((int(m[1]), e) for e in entries if (m := _CLAIM_NAME.fullmatch(e.name)))

    def _holder(self) -> _Held | None:
        if not (claims := self._claims()):
            return None
        number, entry = claims[-1]
        # The listing names the version, so a process need not fetch one twice.
        content = self.folder.open(entry).read_cached(0, entry.size)
        try:
            return _Held(number, _Claim.model_validate_json(content))
        except ValidationError:
            raise self._not_empty(entry.name) from None

    def _ours(self) -> _Held | None:
        held = self._holder()
        return held if held and held.claim.job_id == self._job.id else None

    def _leftovers(self, earlier: _Held | None) -> list[str]:
        if earlier is None:
            return []
        claim = earlier.claim
        is_ours = claim.job_id in (self._job.id, self._job.retry_of)
        if not is_ours and not claim.ended and not _has_died(claim.owner):
            raise self._busy(f"job {claim.job_id}")
        if self.folder.file(claim.seal):
            raise self._not_empty(claim.seal)
        return claim.files

    def _require_empty(self, but: Collection[str]) -> None:
        known = {*but, *_LITTER, PRIVATE_FOLDER}
        ours = {name.partition("/")[0] for name in but if "/" in name}
        listing = self.folder.list()
        names = [entry.name for entry in listing.files]
        for subfolder in listing.folders:
            if subfolder in ours:
                inside = self.folder.list(subfolder)
                names += [*(entry.name for entry in inside.files), *inside.folders]
            else:
                names.append(subfolder)
        for name in names:
            if name not in known:
                raise self._not_empty(name)

    def _clear(self, names: Collection[str], but: Collection[str] = ()) -> None:
        # The names were read from the destination, so they are not trusted to stay inside it.
        names = [name for name in names if not name.startswith("/") and ".." not in name.split("/")]
        if not names:
            return
        everywhere = [name for name in [*names, *map(staged_name, names)] if name not in but]
        self.folder.abort_uploads(set(everywhere))
        subfolders = {name.rpartition("/")[0] for name in everywhere}
        present = {entry.name for folder in subfolders for entry in self.folder.list(folder).files}
        for name in dict.fromkeys(everywhere):
            if name in present:
                self.folder.delete(name)

    def _drop_claims(self) -> None:
        for _, entry in self._claims():
            self.folder.delete(entry.name)

    def _busy(self, holder: str) -> StorageError:
        return StorageError(
            "destination_busy",
            f"destination: {self.folder.uri} is being written by {holder}; wait for it to end, or "
            f"choose another. If that job is gone for good, delete the destination",
        )

    def _not_empty(self, name: str) -> StorageError:
        return StorageError(
            "destination_not_empty",
            f"destination: {self.folder.uri} already holds {name}, and nothing is ever "
            "overwritten; choose a new or empty folder",
        )
