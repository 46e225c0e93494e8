"""Handles paths and URIs. Each storage is imported when first named, as boto3 is slow to load."""

import os
import re
from pathlib import Path

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.request import JobRequest
from weighbridge.storage.files import Folder
from weighbridge.storage.local import LocalFolder
from weighbridge.storage.read_cache import ReadCache

HUB_TYPE = "(models|datasets|spaces|kernels|buckets)"
_ROOT_URI = re.compile(
    rf"s3://[^/]*|hf://({HUB_TYPE}/)?[^/]*(/[^/@]*(@(refs/(pr|convert)/)?[^/]*)?)?"
)


def is_local(location: str) -> bool:
    return not location.startswith(("s3://", "hf://"))


def absolute(location: str) -> str:
    if not is_local(location):
        return location
    # Not resolved: a file in the Hub's cache is a link whose target has lost its name.
    path = Path(os.path.expanduser(location)).absolute()  # noqa: PTH111 - pathlib raises on ~typo
    if ".." in path.parts:
        path = path.parent.resolve() / path.name if path.name != ".." else path.resolve()
    return str(path)


def join(location: str, *names: str) -> str:
    return "/".join([location.rstrip("/"), *names])


def split(location: str) -> tuple[str, str] | None:
    """Returns the parent and the last name, or None for a bucket, a repository or the root."""
    location = location.rstrip("/")
    if not location or _ROOT_URI.fullmatch(location):
        return None
    parent, _, name = location.rpartition("/")
    return parent or "/", name


def require_text(field: str, location: str) -> None:
    """Refuses a path in another encoding than UTF-8, which no JSON document can name."""
    if re.search("[\ud800-\udfff]", location):
        shown = location.encode(errors="surrogateescape").decode(errors="backslashreplace")
        raise RequestError(ErrorCode.INVALID_REQUEST, f"{field}: {shown} is not UTF-8; rename it")


def require_plain_destination(location: str) -> None:
    names = location.removeprefix("s3://").rstrip("/").split("/")
    if not is_local(location) and {"", ".", ".."} & {*names[1:]}:
        problem = "has `//`, `.` or `..` in it, which some stores fold away; leave that out"
        raise RequestError(ErrorCode.INVALID_REQUEST, f"destination: {location} {problem}")


def with_absolute_paths(request: JobRequest) -> JobRequest:
    paths = {field: absolute(location) for field, location in request.locations().items()}
    for field, path in paths.items():
        require_text(field, path)
    if "destination" in paths:
        require_plain_destination(paths["destination"])
    sections = {
        name: section.model_copy(update={"text_uri": paths.pop(f"{name}.text_uri", None)})
        for name in ("validation", "calibration")
        if (section := getattr(request, name))
    }
    return request.model_copy(update={**paths, **sections})


def open_folder(location: str, writer: str | None = None, cache: ReadCache | None = None) -> Folder:
    if location.startswith("hf://"):
        message = f"{location} is read-only; use s3:// or a path"
        raise RequestError(ErrorCode.INVALID_REQUEST, message)
    if location.startswith("s3://"):
        from weighbridge.storage.s3 import S3Folder

        return S3Folder(location, writer, cache)
    return LocalFolder(absolute(location), writer)
