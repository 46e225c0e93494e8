"""What lets one release read the documents that another release stored.

A new field changes no format version, as readers pass over the fields that they do not know. The
version rises only when an older reader would misread the document.
"""

from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    SerializationInfo,
    ValidationInfo,
    WrapSerializer,
)

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import WeighbridgeError
from weighbridge.contract.options import KEEP_UNKNOWN_FIELDS
from weighbridge.contract.request import JobRequest

SCHEMA_VERSION = 1


class NewerFormatError(WeighbridgeError):
    """A document has a format that only a later release can read."""

    def __init__(self, message: str) -> None:
        super().__init__(ErrorCode.NEWER_FORMAT, message)
        self.args = (message,)


def require_known_version(document: str, version: int) -> int:
    if version > SCHEMA_VERSION:
        raise NewerFormatError(
            f"{document} has format version {version}, and this release of Weighbridge reads up "
            f"to version {SCHEMA_VERSION}; upgrade it"
        )
    return version


def _check_version(version: int, info: ValidationInfo) -> int:
    # The error is no ValueError, so it goes before whatever else is wrong with the document.
    return require_known_version(f"the {(info.config or {}).get('title', 'document')}", version)


def _read_request(fields: Any) -> JobRequest:
    return JobRequest.model_validate(fields, context=KEEP_UNKNOWN_FIELDS)


def _write_set_fields(request: JobRequest, _: Any, info: SerializationInfo) -> dict[str, Any]:
    return request.model_dump(mode=info.mode, exclude_unset=True)


SchemaVersion = Annotated[int, AfterValidator(_check_version)]

StoredRequest = Annotated[JobRequest, BeforeValidator(_read_request)]
"""A request inside a stored document. The fields that a later release added are kept."""

SparseRequest = Annotated[StoredRequest, WrapSerializer(_write_set_fields)]
"""A stored request that is written without its defaults, so that older workers can read it."""


def unknown_fields(options: BaseModel) -> list[str]:
    """Returns the paths of the fields that a later release set in a stored request."""
    unknown = [name for name, value in (options.model_extra or {}).items() if value is not None]
    for name, value in options:
        if isinstance(value, BaseModel):
            unknown += [f"{name}.{inner}" for inner in unknown_fields(value)]
    return unknown
