"""What the operator sets through the environment."""

import os
from dataclasses import dataclass
from pathlib import Path

from weighbridge.errors import RequestError
from weighbridge.storage.locations import absolute

DEFAULT_DATA_FOLDER = Path("weighbridge-data")


@dataclass(frozen=True)
class Settings:
    store: str
    allow: tuple[str, ...]
    """What requests may name, beside the store."""

    redis_url: str | None = None
    """Set in cluster mode."""

    ledger_folder: Path | None = None
    """Set in embedded mode."""


def redis_url() -> str | None:
    return os.environ.get("WEIGHBRIDGE_REDIS_URL") or None


def store(data_folder: Path = DEFAULT_DATA_FOLDER) -> str:
    location = os.environ.get("WEIGHBRIDGE_STORE") or str(data_folder)
    if "://" in location and not location.startswith("s3://"):
        raise RequestError("invalid_setting", "WEIGHBRIDGE_STORE must be a folder or s3:// prefix")
    return absolute(location)


def read_settings(data_folder: Path) -> Settings:
    if redis_url() is None:
        ledger_folder = Path(absolute(str(data_folder))) / "ledger"
        return Settings(store(data_folder), _allow("hf://", "."), ledger_folder=ledger_folder)
    if not os.environ.get("WEIGHBRIDGE_STORE"):
        raise RequestError(
            "invalid_setting",
            "cluster mode needs WEIGHBRIDGE_STORE: an s3:// prefix, or a folder that workers share",
        )
    return Settings(store(), _allow("hf://"), redis_url=redis_url())


def _allow(*default: str) -> tuple[str, ...]:
    listed = os.environ.get("WEIGHBRIDGE_ALLOW")
    roots = default if listed is None else [root.strip() for root in listed.split(",")]
    for root in roots:
        if "://" in root and not root.startswith(("hf://", "s3://")):
            message = f"WEIGHBRIDGE_ALLOW: {root!r} is not a folder, or an hf:// or s3:// prefix"
            raise RequestError("invalid_setting", message)
    return tuple(absolute(root) for root in roots if root)
