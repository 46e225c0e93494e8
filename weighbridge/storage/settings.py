"""What the operator sets for storage, through the environment."""

import os
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from weighbridge.errors import RequestError


class StorageSettings(BaseModel):
    model_config = ConfigDict(
        alias_generator=lambda name: f"WEIGHBRIDGE_{name.upper()}", frozen=True, defer_build=True
    )

    outage_seconds: Annotated[float, Field(ge=0, lt=1e9)] = 900


def storage_settings() -> StorageSettings:
    """Reads the settings anew. An empty variable counts as unset."""
    try:
        return StorageSettings.model_validate({k: v for k, v in os.environ.items() if v})
    except ValidationError as error:
        problems = (": ".join([*map(str, e["loc"]), e["msg"]]) for e in error.errors())
        raise RequestError("invalid_setting", "; ".join(problems)) from None
