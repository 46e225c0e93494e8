"""The small JSON files of a checkpoint."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from io import BytesIO
from itertools import chain
from typing import Any

from weighbridge.checkpoint.checkpoint import CONFIG_NAME
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.storage.files import File
from weighbridge.storage.storable import storable

MAX_DOCUMENT_BYTES = 100_000_000
_MAX_CONFIG_BYTES = 16_000_000
_MAX_CONFIG_DEPTH = 64
_MAX_VALUES = 3_000_000
"""Each takes about 60 bytes of memory once it is parsed, however few it takes in the file."""

_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(file: File, beginning: bytes) -> None:
    if beginning.startswith(_LFS_POINTER):
        raise CheckpointError(
            ErrorCode.LFS_POINTER,
            f"{file.uri} is a Git LFS pointer, not the file itself; run `git lfs pull`",
        )


def read_json_object(file: File) -> dict[str, Any]:
    limit = _MAX_CONFIG_BYTES if file.name == CONFIG_NAME else MAX_DOCUMENT_BYTES
    if file.size > limit:
        raise _too_large(file, f"is over {limit // 1_000_000} MB")
    content = file.read_all()
    refuse_lfs_pointer(file, content)
    if sum(map(content.count, (b",", b"[", b"{"))) > _MAX_VALUES:
        raise _too_large(file, f"holds over {_MAX_VALUES:,} values")
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            ErrorCode.INVALID_JSON,
            f"{file.uri} is not valid JSON ({error}); repair or download it again",
        ) from None
    if not isinstance(document, dict):
        raise CheckpointError(ErrorCode.INVALID_JSON, f"{file.uri} must hold a JSON object")
    if file.name == CONFIG_NAME and _is_too_deep(document):
        raise _too_large(file, f"is nested over {_MAX_CONFIG_DEPTH} levels deep")
    return document


def _is_too_deep(document: dict[str, Any]) -> bool:
    level: list[Any] = [document]
    for _ in range(_MAX_CONFIG_DEPTH):
        values = chain.from_iterable(e.values() if isinstance(e, dict) else e for e in level)
        level = [value for value in values if isinstance(value, dict | list)]
    return bool(level)


def _too_large(file: File, excess: str) -> CheckpointError:
    return CheckpointError(ErrorCode.LIMIT_EXCEEDED, f"{file.uri} {excess}; is it the right file?")


def json_bytes(document: Mapping[str, Any] | list[Any]) -> bytes:
    content = BytesIO()  # `dumps` would hold every piece of a large index as a string of its own.
    content.writelines(map(str.encode, json.JSONEncoder(indent=2).iterencode(document)))
    content.write(b"\n")
    return content.getvalue()


def fixed_json(document: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], bytes]:
    """Returns the maker of a document that does not depend on the weight files' notes."""
    return partial(_fixed, json_bytes(document))


@storable
def _fixed(content: bytes, notes: Mapping[str, Any]) -> bytes:
    return content
