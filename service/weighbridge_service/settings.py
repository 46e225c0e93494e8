"""The environment variables that an operator sets. Each command reads only those that it uses.

A field's `description` completes the error that names its variable. No error quotes a value,
since many are secret.
"""

import base64
import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticUseDefault
from pydantic_settings import BaseSettings, SettingsConfigDict

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.storage.locations import absolute
from weighbridge_workers.supervisor import STALL_SECONDS

DEFAULT_DATA_FOLDER = Path("weighbridge-data")
_WEB_SCHEMES = ("http://", "https://")
_WEB_URL = re.compile(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[^\s?#]*)?")


def _split_at_commas(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _store_location(location: str) -> str:
    if "://" in location and not location.startswith("s3://"):
        raise ValueError
    return absolute(location)


def _allowed_root(root: str) -> str:
    if _WEB_URL.fullmatch(root):
        return root
    if "://" in root and not root.startswith(("hf://", "s3://")):
        raise ValueError
    return absolute(root)


def _base_url(text: str) -> str | None:
    url = text.rstrip("/")
    if url and not _WEB_URL.fullmatch(url):
        raise ValueError
    return url or None


def _decode_secret(secret: str) -> bytes:
    return base64.b64decode(secret.removeprefix("whsec_"), validate=True)


_T = TypeVar("_T")
_CommaList = Annotated[tuple[_T, ...], BeforeValidator(_split_at_commas)]
_Positive = Annotated[
    float, Field(gt=0, lt=1e9, description="must be a number above 0 and below 1e9")
]
_BaseUrl = Annotated[
    str | None,
    AfterValidator(_base_url),
    Field(description="must look like https://host[:port][/path]"),
]
_Tokens = Annotated[
    _CommaList[Annotated[str, Field(pattern="^[!-~]+$")]],
    Field(repr=False, description="must be ASCII without spaces, with commas between tokens"),
]
_WebhookKey = Annotated[bytes, Field(min_length=24), BeforeValidator(_decode_secret)]


class _Environment(BaseSettings):
    model_config = SettingsConfigDict(
        frozen=True, case_sensitive=True, enable_decoding=False, validate_default=False
    )

    @classmethod
    def read(cls, **flags: Any) -> Self:
        """Reads the variables. `flags` fills the fields that come from the command line."""
        try:
            return cls(**flags)
        except ValidationError as error:
            name, *indices = error.errors()[0]["loc"]
        cure = next(field.description for field in cls.model_fields.values() if field.alias == name)
        subject = f"{name}: entry {int(indices[0]) + 1}" if indices else name
        raise _invalid(f"{subject} {cure}")

    @field_validator("*", mode="before")
    @classmethod
    def _treat_empty_as_unset(cls, value: object, info: ValidationInfo) -> object:
        # An empty allow-list is the way to allow nothing but the store.
        if value == "" and info.field_name != "listed_roots":
            raise PydanticUseDefault
        return value


class LogSettings(_Environment):
    format: Literal["json", "text"] | None = Field(
        None, alias="WEIGHBRIDGE_LOG_FORMAT", description="must be json or text"
    )


class _UnitSettings(_Environment):
    stall_seconds: _Positive = Field(STALL_SECONDS, alias="WEIGHBRIDGE_STALL_SECONDS")


class _RedisSettings(_Environment):
    redis_url: str | None = Field(None, alias="WEIGHBRIDGE_REDIS_URL", repr=False)
    """The URL selects cluster mode."""


class WorkerSettings(_UnitSettings, _RedisSettings):
    drain_seconds: float = Field(
        0,
        alias="WEIGHBRIDGE_DRAIN_SECONDS",
        ge=0,
        lt=1e9,
        description="must be 0, or a number above 0 and below 1e9",
    )


class JobSettings(_UnitSettings):
    """Every process that admits jobs needs these settings, with or without a server."""

    data_folder: Path
    named_store: Annotated[str, AfterValidator(_store_location)] | None = Field(
        None, alias="WEIGHBRIDGE_STORE", description="must be a folder or s3:// prefix"
    )

    @property
    def result_store(self) -> str:
        return self.named_store or absolute(str(self.data_folder))


class ServiceSettings(JobSettings, _RedisSettings):
    listed_roots: _CommaList[Annotated[str, AfterValidator(_allowed_root)]] | None = Field(
        None,
        alias="WEIGHBRIDGE_ALLOW",
        description="is not a folder, an hf:// or s3:// prefix, or a webhook's "
        "https://host[:port][/path]",
    )
    tokens: _Tokens = Field((), alias="WEIGHBRIDGE_API_TOKENS")
    read_tokens: _Tokens = Field((), alias="WEIGHBRIDGE_API_READ_TOKENS")
    public_url: _BaseUrl = Field(None, alias="WEIGHBRIDGE_PUBLIC_URL")
    s3_public_url: _BaseUrl = Field(None, alias="WEIGHBRIDGE_S3_PUBLIC_URL")
    proxies_downloads: bool = Field(
        False, alias="WEIGHBRIDGE_PROXY_DOWNLOADS", description="must be true or false"
    )
    webhook_keys: _CommaList[_WebhookKey] = Field(
        (),
        alias="WEIGHBRIDGE_WEBHOOK_SECRETS",
        repr=False,
        description="must be whsec_ and 24 or more bytes in base64; "
        "make one with `echo whsec_$(openssl rand -base64 32)`",
    )
    max_jobs: Annotated[_Positive, AfterValidator(math.ceil)] = Field(
        10_000, alias="WEIGHBRIDGE_MAX_JOBS"
    )
    retention_days: _Positive = Field(30, alias="WEIGHBRIDGE_RETENTION_DAYS")

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.redis_url and not self.named_store:
            raise _invalid(
                "cluster mode needs WEIGHBRIDGE_STORE: "
                "an s3:// prefix, or a folder that workers share"
            )
        if self.webhook_allow and not self.webhook_keys:
            raise _invalid(
                "WEIGHBRIDGE_ALLOW names a webhook's host, so set WEIGHBRIDGE_WEBHOOK_SECRETS too"
            )
        return self

    @property
    def allow(self) -> tuple[str, ...]:
        """Returns the locations that requests may name, beside the result store."""
        if self.listed_roots is None:
            return ("hf://",) if self.redis_url else ("hf://", absolute("."))
        return tuple(root for root in self.listed_roots if not root.startswith(_WEB_SCHEMES))

    @property
    def webhook_allow(self) -> tuple[str, ...]:
        return tuple(root for root in self.listed_roots or () if root.startswith(_WEB_SCHEMES))

    @property
    def ledger_folder(self) -> Path | None:
        """Returns the folder of the SQLite ledger, or None in cluster mode."""
        return None if self.redis_url else Path(absolute(str(self.data_folder)), "ledger")

    @property
    def has_tokens(self) -> bool:
        return bool(self.tokens or self.read_tokens)

    @property
    def path_prefix(self) -> str:
        return urlsplit(self.public_url or "").path


def _invalid(message: str) -> RequestError:
    return RequestError(ErrorCode.INVALID_SETTING, message)
