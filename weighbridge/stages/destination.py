"""Gives a destination to one job at a time, which replaces and deletes only what jobs wrote."""

import hashlib
import logging
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from itertools import compress

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError, StorageError
from weighbridge.contract.job import OutputFile
from weighbridge.stages import receipts
from weighbridge.stages.claims import (
    Claim,
    NumberedClaim,
    claim_name,
    current_claim,
    is_running,
    list_claims,
    not_empty,
    refuse_nesting,
    running_name,
    staged_name,
)
from weighbridge.stages.protocol import JobContext, OnProgress
from weighbridge.stages.published import published_outcome
from weighbridge.storage.allow import require_allowed
from weighbridge.storage.files import PRIVATE_FOLDER, Folder, taken
from weighbridge.storage.locations import open_folder, require_plain_destination
from weighbridge.storage.marks import delete_drafts_and_marks, is_private
from weighbridge.storage.parallel import map_in_threads

_IGNORED_NAMES = {".DS_Store", ".gitkeep", "lost+found", "Thumbs.db"}
_CLAIM_COPY = "claim.json"
"""This file in the workspace tells what to clear if the destination is deleted with its claim."""

_log = logging.getLogger(__name__)


class Destination:
    def __init__(self, job: JobContext) -> None:
        # A link may have taken the folder's place since the job was submitted.
        require_allowed("destination", job.destination, job.allow)
        self._job = job
        # A retry has the mark of the job whose shards it takes over.
        self._writer = hashlib.sha256((job.receipts or job.id).encode()).hexdigest()[:16]
        self._test_file = f"{PRIVATE_FOLDER}/{job.id}.trial"
        self.folder: Folder = open_folder(job.destination, self._writer)

    def require_claimable(self) -> tuple[NumberedClaim | None, list[str]]:
        """Only reads. Returns the claim of an ended job, and the files that it left."""
        require_plain_destination(self._job.destination)
        self.folder.require_writable()
        refuse_nesting(self._job)
        earlier = current_claim(self.folder)
        leftovers = self._leftovers(earlier)
        self._require_empty(but=leftovers)
        return earlier, leftovers

    def claim(self, files: list[str], last_file: str, uploads: list[str]) -> None:
        """Takes the destination, proves that it can be written, and clears an ended job's files."""
        job = self._job
        earlier, leftovers = self.require_claimable()
        self._check_permissions(moves=any(map(is_private, uploads)))
        claim = Claim(
            job_id=job.id,
            owner=job.owner,
            files=files,
            seal=last_file,
            receipts=job.receipts,
            workspace=job.workspace,
            writers=[self._writer],
            uploads=uploads,
        )
        if earlier:
            claim = _with_leftovers(claim, earlier.claim, leftovers)
        content = claim.model_dump_json().encode()
        # The result is ignored: a request that is repeated after a lost reply finds its own file.
        self.folder.create(claim_name(earlier.number + 1 if earlier else 1), content)
        held = self._confirm(leftovers)
        open_folder(job.workspace).put(_CLAIM_COPY, content)
        if earlier:
            if earlier.claim.job_id != job.id:
                self.folder.delete(running_name(earlier.claim.job_id))
            resumes = job.retry_of and earlier.claim.receipts == job.receipts
            finished = receipts.shard_names(job) if resumes else set()
            self._clear(held.claim, but=finished & {*files, *map(staged_name, files)})

    def _check_permissions(self, moves: bool) -> None:
        self.folder.check_permissions(self._test_file, moves)
        self.folder.create(running_name(self._job.id), b"")
        if self.folder.create(running_name(self._job.id), b""):
            _log.warning(
                "the store of %s ignores If-None-Match, so two writers that reach a file at the "
                "same moment can overwrite each other",
                self.folder.uri,
            )

    def _confirm(self, leftovers: Collection[str]) -> NumberedClaim:
        """Looks again, as another job may have come, or even published, since the first look."""
        held = current_claim(self.folder)
        if held is None or held.claim.job_id != self._job.id:
            raise self._busy(f"job {held.claim.job_id}" if held else "another job")
        try:
            self._require_empty(but=leftovers)
            refuse_nesting(self._job)
        except StorageError:
            self._drop(held)
            raise
        return held

    def require_held(self) -> Claim:
        held = current_claim(self.folder)
        if held is None:
            raise StorageError(
                ErrorCode.FILE_CHANGED,
                f"destination: {self.folder.uri} was deleted or emptied while the job was writing "
                "it; submit the job again",
            )
        if held.claim.job_id != self._job.id:
            raise self._busy(f"job {held.claim.job_id}")
        return held.claim

    def require_intact(self, written: OutputFile, on_progress: OnProgress) -> None:
        """Raises unless this weight file, staged or in its place, is the one that the job wrote."""
        file = self.folder.file(staged_name(written.name)) or self.folder.file(written.name)
        if file and file.size == written.size:
            name = file.entry.name
            if is_private(name) or self.folder.is_marked(name, [self._writer]):
                return
            digest = hashlib.sha256()  # The first release's workers mark nothing.
            for chunk in file.chunks():
                digest.update(chunk)
                on_progress(len(chunk))
            if digest.hexdigest() == written.sha256:
                return
        raise StorageError(
            ErrorCode.FILE_CHANGED,
            f"destination: {self.folder.uri}/{written.name} was deleted or replaced while the job "
            "ran; submit the job again",
        )

    def write(self, name: str, content: bytes) -> None:
        """Writes a small file, unless it is there already. It never replaces other bytes."""
        # Some servers would not refuse the write, so the name is looked up first.
        if not self.folder.file(name) and self.folder.create(name, content):
            return
        stored = self.folder.file(name)
        if not stored or stored.size != len(content) or stored.read_all() != content:
            raise taken(f"{self.folder.uri}/{name}")

    def remove(self, names: Iterable[str]) -> None:
        """Deletes those of these files that an earlier attempt wrote."""
        self._purge(self.require_held(), names)

    def end(self) -> None:
        """Frees the destination, but leaves the unpublished files for the next job to clear."""
        if held := self._own_claim():
            ended = held.claim.model_copy(update={"ended": True})
            try:
                self.folder.put(claim_name(held.number), ended.model_dump_json().encode())
            except StorageError:
                if not ended.writers:  # Otherwise the next step frees it, and needs no room.
                    raise
            self.folder.delete(running_name(self._job.id))

    def release(self) -> None:
        """Drops the claim of a job that has published."""
        if held := self._own_claim():
            self.folder.abort_uploads(held.claim.upload_names())
            self._drop(held)

    def abandon(self) -> None:
        """Clears the destination of a job that has not published, and frees it for another."""
        held = current_claim(self.folder)
        if held and held.claim.job_id == self._job.id:
            self._clear_and_free(held)
        elif held is None and (copy := open_folder(self._job.workspace).file(_CLAIM_COPY)):
            claim = Claim.model_validate_json(copy.read_all())
            if not self.folder.file(claim.seal):
                self._clear(claim)
        # A job leaves these even if it never got the destination, and perhaps never could.
        with suppress(StorageError, RequestError):
            self.folder.delete(running_name(self._job.id))
            if held is None or self._writer not in held.claim.writers:
                delete_drafts_and_marks(self.folder, [self._writer])
            self.folder.purge(self._test_file)
            self.folder.abort_uploads({self._test_file})

    def _clear_and_free(self, held: NumberedClaim) -> None:
        try:
            finished = receipts.shard_names(self._job) if self._job.keeps_shards else set()
            # Its retry has the same mark, and may have published.
            has_last_file = self.folder.is_marked(held.claim.seal, held.claim.writers)
            if not has_last_file and not published_outcome(self._job):
                self._clear(held.claim, but=finished)
        except StorageError:
            self.end()
            raise
        if finished:
            self.end()
        else:
            self._drop(held)

    def expire(self) -> None:
        """Clears what an ended job left, unless someone has since made it loadable."""
        held = self._own_claim()
        if held and not self.folder.file(held.claim.seal):
            self._clear(held.claim)
            self._drop(held)

    def _own_claim(self) -> NumberedClaim | None:
        held = current_claim(self.folder)
        return held if held and held.claim.job_id == self._job.id else None

    def _require_free(self, held: NumberedClaim | None) -> None:
        if held is None or held.claim.job_id in (self._job.id, self._job.retry_of):
            return
        if is_running(held.claim, self.folder, self._job):
            raise self._busy(f"job {held.claim.job_id}")

    def _leftovers(self, earlier: NumberedClaim | None) -> list[str]:
        if earlier is None:
            return []
        self._require_free(earlier)
        if self.folder.file(earlier.claim.seal):
            raise not_empty(self.folder, earlier.claim.seal)
        return self._written(earlier.claim, earlier.claim.files)

    def _require_empty(self, but: Collection[str]) -> None:
        known = {*but, *_IGNORED_NAMES, PRIVATE_FOLDER}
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
                self._require_free(current_claim(self.folder))  # A job may only just have come.
                raise not_empty(self.folder, name)

    def _written(self, claim: Claim, names: Iterable[str]) -> list[str]:
        """Returns those of these files that are there, and that the claim's jobs wrote."""
        # The names were read from the destination, so they are not trusted to stay inside it.
        names = {name for name in names if not name.startswith("/") and ".." not in name.split("/")}
        subfolders = {name.rpartition("/")[0] for name in names}
        entries = [entry for folder in subfolders for entry in self.folder.list(folder).files]
        present = {entry.name for entry in entries} & names
        known = {*filter(is_private, present), *(claim.known_by_name() & present)}
        others = list(present - known)
        marks = map_in_threads(partial(self.folder.is_marked, writers=claim.writers), others)
        return sorted([*known, *compress(others, marks)])

    def _purge(self, claim: Claim, names: Iterable[str]) -> None:
        map_in_threads(self.folder.purge, self._written(claim, names))

    def _clear(self, claim: Claim, but: Collection[str] = ()) -> None:
        self.folder.abort_uploads(claim.upload_names() - {*but})
        self._purge(claim, {*claim.files, *map(staged_name, claim.files)} - {*but})

    def _drop(self, held: NumberedClaim) -> None:
        claims = [entry.name for number, entry in list_claims(self.folder) if number <= held.number]
        delete_drafts_and_marks(self.folder, [self._writer, *held.claim.writers])
        for name in [running_name(self._job.id), *claims]:
            self.folder.delete(name)

    def _busy(self, holder: str) -> StorageError:
        return StorageError(
            ErrorCode.DESTINATION_BUSY,
            f"destination: {self.folder.uri} is being written by {holder}; wait for it to end, or "
            f"choose another. If that job is gone for good, delete the destination",
        )


def _with_leftovers(claim: Claim, earlier: Claim, leftovers: list[str]) -> Claim:
    """Returns a claim that covers the earlier job's files too, in case its own job dies first."""
    update = {
        "files": sorted({*claim.files, *earlier.files}),
        "writers": sorted({*claim.writers, *earlier.writers}),
        "unmarked": sorted(earlier.known_by_name() & {*leftovers}),
        "uploads": sorted(claim.upload_names() | earlier.upload_names()),
    }
    return claim.model_copy(update=update)
