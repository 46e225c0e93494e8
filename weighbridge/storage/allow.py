"""Keeps a request to the folders and prefixes that the operator has listed."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.storage.locations import HUB_TYPE, absolute, is_local


def _real(location: str) -> Path:
    return Path(os.path.realpath(absolute(location)))


def contains(root: str, location: str) -> bool:
    """Returns whether `location` is `root` or lies under it, once links are followed."""
    if is_local(root) or is_local(location):
        return is_local(root) and is_local(location) and _real(location).is_relative_to(_real(root))
    # Servers and HTTP clients may fold `..` away.
    if ".." in location.split("/"):
        return False
    if root in ("s3://", "hf://"):
        return location.startswith(root)
    root, location = _with_hub_type(root), _with_hub_type(location)
    ends = "/@" if root.startswith("hf://") else "/"
    return re.match(f"{re.escape(root.rstrip('/'))}([{ends}]|$)", location) is not None


def _with_hub_type(location: str) -> str:
    return re.sub(f"^hf://(?!{HUB_TYPE}(/|$))", "hf://models/", location)


def require_allowed(field: str, location: str, allow: Sequence[str] | None) -> None:
    if allow is None or any(contains(root, location) for root in allow):
        return
    if is_local(location) and _is_cached_blob(location, allow):
        return
    raise RequestError(
        ErrorCode.NOT_ALLOWED,
        f"{field}: {location} is outside the places that this service may use, or links to "
        "something that is; ask its operator to add it to WEIGHBRIDGE_ALLOW",
    )


def _is_cached_blob(location: str, allow: Sequence[str]) -> bool:
    """Allows the link from `<cache>/<repo>/snapshots/<commit>/<name>` to a blob of that cache."""
    folder = _real(str(Path(absolute(location)).parent))
    if not any(contains(root, str(folder)) for root in allow):
        return False
    blob = _real(location)
    return any(
        blob.is_relative_to(owner / "blobs")
        for snapshots in folder.parents
        if snapshots.name == "snapshots" and snapshots.parent.name.startswith("models--")
        for owner in (snapshots.parent, snapshots.parent.parent)
    )
