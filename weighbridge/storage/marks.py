"""Names the drafts and marks that a job keeps in a destination's private folder.

A mark is an empty file whose name says that a writer wrote one version of one file.
"""

import hashlib
import os
import secrets
from collections.abc import Collection
from typing import Literal

from weighbridge.storage.files import PRIVATE_FOLDER, Entry, Folder


def is_private(name: str) -> bool:
    return name.startswith(f"{PRIVATE_FOLDER}/")


def draft_prefix(name: str) -> str:
    return f"{PRIVATE_FOLDER}/{_digest(name)}"


def new_draft_name(name: str, writer: str | None, kind: Literal["part", "draft"]) -> str:
    """Returns a new name for an upload, which is a `part`, or for a small file's `draft`."""
    return f"{draft_prefix(name)}.{secrets.token_hex(8)}.{writer}.{kind}"


def mark_name(entry: Entry, writer: str) -> str:
    version = _digest(f"{entry.name} {entry.size} {entry.version}")
    return f"{PRIVATE_FOLDER}/{version}.{writer}.mark"


def has_mark(folder: Folder, entry: Entry, writers: Collection[str]) -> bool:
    return any(folder.file(mark_name(entry, writer)) for writer in writers)


def delete_drafts_and_marks(folder: Folder, writers: Collection[str]) -> None:
    endings = tuple(f".{writer}.{kind}" for writer in writers for kind in ("part", "draft", "mark"))
    for entry in folder.list(PRIVATE_FOLDER).files:
        if entry.name.endswith(endings):
            folder.delete(entry.name)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
