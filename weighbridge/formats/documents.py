"""The small JSON files of a checkpoint."""

import json
from collections.abc import Mapping
from typing import Any

from weighbridge.errors import CheckpointError
from weighbridge.storage.files import File

MAX_DOCUMENT_BYTES = 100_000_000
_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(file: File, beginning: bytes) -> None:
    if beginning.startswith(_LFS_POINTER):
        raise CheckpointError(
            "lfs_pointer",
            f"{file.uri} is a Git LFS pointer, not the file itself; run `git lfs pull`",
        )


def read_json_object(file: File) -> dict[str, Any]:
    if file.size > MAX_DOCUMENT_BYTES:
        raise CheckpointError("limit_exceeded", f"{file.uri} is over 100 MB; is it the right file?")
    content = file.read_all()
    refuse_lfs_pointer(file, content)
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            "invalid_json", f"{file.uri} is not valid JSON ({error}); repair or download it again"
        ) from None
    if not isinstance(document, dict):
        raise CheckpointError("invalid_json", f"{file.uri} must hold a JSON object")
    return document


def json_bytes(document: Mapping[str, Any]) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()
