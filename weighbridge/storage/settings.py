"""Reads what the operator sets for the library, through the environment."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError

_Buckets = Annotated[
    tuple[Annotated[str, Field(pattern=r"^[\w.-]+$")], ...],
    BeforeValidator(lambda text: text.replace(",", " ").split()),
]


class EnvironmentSettings(BaseSettings):
    """Each field is read from `WEIGHBRIDGE_` and its name. An empty variable counts as unset."""

    model_config = SettingsConfigDict(
        alias_generator=lambda name: f"WEIGHBRIDGE_{name.upper()}",
        case_sensitive=True,
        enable_decoding=False,
        env_ignore_empty=True,
        frozen=True,
        validate_default=False,
    )

    @classmethod
    def read(cls) -> Self:
        try:
            return cls()
        except ValidationError as error:
            problems = (": ".join([*map(str, e["loc"][:1]), e["msg"]]) for e in error.errors())
            raise RequestError(ErrorCode.INVALID_SETTING, "; ".join(problems)) from None


class StorageSettings(EnvironmentSettings):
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
