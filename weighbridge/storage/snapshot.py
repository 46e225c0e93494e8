"""Pins the files of a location. Every unit of a job reads these versions or fails."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import StorageError
from weighbridge.storage.allow import require_allowed
from weighbridge.storage.files import Entry, File, ReadableFolder
from weighbridge.storage.locations import absolute, is_local, join, open_folder, split
from weighbridge.storage.read_cache import ReadCache

_MAX_SUBFOLDERS = 64


@dataclass(frozen=True)
class Snapshot:
    folder: str
    files: Mapping[str, File]
    """These are the folder's files and those one level down, but for hidden ones."""

    named: str | None = None
    """The location named this file, if it named one. `files` then holds its siblings."""

    @property
    def uri(self) -> str:
        return join(self.folder, self.named) if self.named else self.folder

    def to_json(self) -> dict[str, Any]:
        entries = [list(file.entry) for file in self.files.values()]
        return {"folder": self.folder, "named": self.named, "files": entries}

    @classmethod
    def from_json(
        cls, pinned: Mapping[str, Any], workspace: str | None = None, cache: ReadCache | None = None
    ) -> "Snapshot":
        folder = open_readable(pinned["folder"], workspace, cache)
        files = {entry[0]: folder.open(Entry(*entry)) for entry in pinned["files"]}
        return cls(pinned["folder"], files, pinned["named"])


def take_snapshot(
    field: str, location: str, allow: Sequence[str] | None = None, workspace: str | None = None
) -> Snapshot:
    location = absolute(location)
    require_allowed(field, location, allow)
    snapshot = _of_file(location, workspace) or _of_folder(open_readable(location, workspace))
    if not snapshot.files:
        hint = "; for a model on the Hub, write hf://org/name" if is_local(location) else ""
        raise StorageError(ErrorCode.NOT_FOUND, f"{field}: there are no files at {location}{hint}")
    if is_local(location):
        for file in snapshot.files.values():
            require_allowed(field, file.uri, allow)
    return snapshot


def _is_hidden(name: str) -> bool:
    # Only root may list the `lost+found` at the top of a mounted volume.
    return name.rpartition("/")[2].startswith(".") or name == "lost+found"


def _of_file(location: str, workspace: str | None) -> Snapshot | None:
    parts = None if location.endswith("/") else split(location)
    if parts is None:
        return None
    folder = open_readable(parts[0], workspace)
    try:
        named = folder.file(parts[1])
    except StorageError as error:
        # Credentials that are limited to a prefix may not ask about the key `prefix` itself.
        if error.code == ErrorCode.ACCESS_DENIED and location.startswith("s3://"):
            return None
        raise
    if named is None:
        return None
    siblings = [entry for entry in folder.list().files if not _is_hidden(entry.name)]
    files = {entry.name: folder.open(entry) for entry in siblings} | {named.name: named}
    return Snapshot(folder.uri, files, named.name)


def _of_folder(folder: ReadableFolder) -> Snapshot:
    top = folder.list()
    entries = list(top.files)
    subfolders = [name for name in top.folders if not _is_hidden(name)]
    for name in subfolders[:_MAX_SUBFOLDERS]:
        entries += folder.list(name).files
    return Snapshot(folder.uri, {e.name: folder.open(e) for e in entries if not _is_hidden(e.name)})


def open_readable(
    location: str, workspace: str | None = None, cache: ReadCache | None = None
) -> ReadableFolder:
    """Opens any location. A job gives its `workspace`, so that its workers share Hub links."""
    if location.startswith("hf://"):
        from weighbridge.storage.hub import HubFolder

        return HubFolder(location, workspace, cache or ReadCache())
    return open_folder(location, cache=cache)
