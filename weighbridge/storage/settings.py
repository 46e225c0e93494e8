"""What the operator sets for storage, through the environment."""

import os
from functools import cache
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError

_PREFIX = "WEIGHBRIDGE_"
_Buckets = Annotated[
    tuple[Annotated[str, Field(pattern=r"^[\w.-]+$")], ...],
    BeforeValidator(lambda text: text.replace(",", " ").split()),
]


class StorageSettings(BaseModel):
    model_config = ConfigDict(
        alias_generator=lambda name: _PREFIX + name.upper(), frozen=True, defer_build=True
    )

    outage_seconds: Annotated[float, Field(ge=0, lt=1e9)] = 900
    s3_encryption: Literal["AES256", "aws:kms", "aws:kms:dsse"] | None = None
    s3_kms_key: str | None = None
    s3_requester_pays_buckets: _Buckets = ()
    s3_unsigned_buckets: _Buckets = ()

    @model_validator(mode="after")
    def _check_key(self) -> Self:
        if self.s3_kms_key and self.s3_encryption == "AES256":
            raise ValueError("WEIGHBRIDGE_S3_KMS_KEY does not go with AES256; unset one of the two")
        return self


def storage_settings() -> StorageSettings:
    """Reads the settings anew. An empty variable counts as unset."""
    return _parse(tuple(item for item in os.environ.items() if item[0].startswith(_PREFIX)))


@cache
def _parse(variables: tuple[tuple[str, str], ...]) -> StorageSettings:
    try:
        return StorageSettings.model_validate({name: text for name, text in variables if text})
    except ValidationError as error:
        problems = (": ".join([*map(str, e["loc"][:1]), e["msg"]]) for e in error.errors())
        raise RequestError(ErrorCode.INVALID_SETTING, "; ".join(problems)) from None
