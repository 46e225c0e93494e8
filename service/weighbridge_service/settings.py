"""What the operator sets through the environment. A message never quotes a secret."""

import base64
import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import TypeAdapter, ValidationError

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.storage.locations import absolute
from weighbridge_workers.supervisor import STALL_SECONDS

DEFAULT_DATA_FOLDER = Path("weighbridge-data")
_WEB = ("http://", "https://")
_MIN_WEBHOOK_KEY_BYTES = 24


@dataclass(frozen=True)
class Settings:
    store: str
    allow: tuple[str, ...]
    """What requests may name, beside the store."""

    redis_url: str | None = field(repr=False)
    """Set in cluster mode."""

    ledger_folder: Path | None
    """Set in embedded mode."""

    tokens: tuple[str, ...] = field(repr=False)
    read_tokens: tuple[str, ...] = field(repr=False)
    public_url: str | None
    s3_public_url: str | None
    proxies_downloads: bool
    """Whether links to files in S3 lead to the API, for a server that users cannot reach."""

    webhook_allow: tuple[str, ...]
    webhook_keys: tuple[bytes, ...] = field(repr=False)
    max_jobs: int
    retention_seconds: float
    stall_seconds: float

    @property
    def has_tokens(self) -> bool:
        return bool(self.tokens or self.read_tokens)

    @property
    def path_prefix(self) -> str:
        return urlsplit(self.public_url or "").path


def redis_url() -> str | None:
    return os.environ.get("WEIGHBRIDGE_REDIS_URL") or None


def store(data_folder: Path = DEFAULT_DATA_FOLDER) -> str:
    location = os.environ.get("WEIGHBRIDGE_STORE") or str(data_folder)
    if "://" in location and not location.startswith("s3://"):
        raise _invalid("WEIGHBRIDGE_STORE must be a folder or s3:// prefix")
    return absolute(location)


def stall_seconds() -> float:
    return _positive("WEIGHBRIDGE_STALL_SECONDS", STALL_SECONDS)


def drain_seconds() -> float:
    name = "WEIGHBRIDGE_DRAIN_SECONDS"
    return 0 if os.environ.get(name, "") in ("", "0") else _positive(name, 0)


def read_settings(data_folder: Path) -> Settings:
    in_cluster = redis_url() is not None
    if in_cluster and not os.environ.get("WEIGHBRIDGE_STORE"):
        raise _invalid(
            "cluster mode needs WEIGHBRIDGE_STORE: an s3:// prefix, or a folder that workers share"
        )
    roots = _allowed_roots("hf://" if in_cluster else "hf://,.")
    settings = Settings(
        store=store(data_folder),
        allow=tuple(absolute(root) for root in roots if not root.startswith(_WEB)),
        redis_url=redis_url(),
        ledger_folder=None if in_cluster else Path(absolute(str(data_folder))) / "ledger",
        tokens=_tokens("WEIGHBRIDGE_API_TOKENS"),
        read_tokens=_tokens("WEIGHBRIDGE_API_READ_TOKENS"),
        public_url=_url("WEIGHBRIDGE_PUBLIC_URL"),
        s3_public_url=_url("WEIGHBRIDGE_S3_PUBLIC_URL"),
        proxies_downloads=_flag("WEIGHBRIDGE_PROXY_DOWNLOADS"),
        webhook_allow=tuple(root for root in roots if root.startswith(_WEB)),
        webhook_keys=tuple(map(_webhook_key, _listed("WEIGHBRIDGE_WEBHOOK_SECRETS"))),
        max_jobs=math.ceil(_positive("WEIGHBRIDGE_MAX_JOBS", 10_000)),
        retention_seconds=_positive("WEIGHBRIDGE_RETENTION_DAYS", 30) * 86_400,
        stall_seconds=stall_seconds(),
    )
    if settings.webhook_allow and not settings.webhook_keys:
        raise _invalid(
            "WEIGHBRIDGE_ALLOW names a webhook's host, so set WEIGHBRIDGE_WEBHOOK_SECRETS too"
        )
    return settings


def _invalid(message: str) -> RequestError:
    return RequestError(ErrorCode.INVALID_SETTING, message)


def _listed(name: str, default: str = "") -> list[str]:
    return [item.strip() for item in os.environ.get(name, default).split(",") if item.strip()]


def _flag(name: str) -> bool:
    try:
        return TypeAdapter(bool).validate_python(os.environ.get(name) or False)
    except ValidationError:
        raise _invalid(f"{name} must be true or false") from None


def _is_url(text: str) -> bool:
    return bool(re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[^\s?#]*)?", text))


def _allowed_roots(default: str) -> list[str]:
    roots = _listed("WEIGHBRIDGE_ALLOW", default)
    for place, root in enumerate(roots, 1):
        if "://" in root and not root.startswith(("hf://", "s3://")) and not _is_url(root):
            raise _invalid(
                f"WEIGHBRIDGE_ALLOW: entry {place} is not a folder, an hf:// or s3:// prefix, or "
                "a webhook's https://host[:port][/path]"
            )
    return roots


def _tokens(name: str) -> tuple[str, ...]:
    tokens = _listed(name)
    if not all(re.fullmatch("[!-~]+", token) for token in tokens):
        raise _invalid(f"{name}: tokens are ASCII without spaces, with commas between")
    return tuple(tokens)


def _url(name: str) -> str | None:
    url = os.environ.get(name, "").rstrip("/")
    if url and not _is_url(url):
        raise _invalid(f"{name} must look like https://host[:port][/path]")
    return url or None


def _webhook_key(secret: str) -> bytes:
    try:
        key = base64.b64decode(secret.removeprefix("whsec_"), validate=True)
    except ValueError:
        key = b""
    if len(key) < _MIN_WEBHOOK_KEY_BYTES:
        raise _invalid(
            "WEIGHBRIDGE_WEBHOOK_SECRETS: a secret is whsec_ and 24 or more bytes in base64; "
            "make one with `echo whsec_$(openssl rand -base64 32)`"
        )
    return key


def _positive(name: str, default: float) -> float:
    try:
        value = float(os.environ.get(name) or default)
    except ValueError:
        value = 0
    if not 0 < value < 1e9:
        raise _invalid(f"{name} must be a number above 0 and below 1e9")
    return value
