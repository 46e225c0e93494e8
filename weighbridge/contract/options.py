"""The base of every part of a request: it refuses unknown fields, and names the nearest."""

import difflib
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationInfo, model_validator

FROM_NEWER_VERSION = object()
"""As the `context` of a validation, drops unknown fields: the request is only to be shown."""


KEEP_UNKNOWN_FIELDS = object()
"""As the `context` of a validation, keeps unknown fields: the request may be stored again."""


class Options(BaseModel):
    # The validator below refuses unknown fields, unless a context says otherwise.
    model_config = ConfigDict(
        extra="allow",
        json_schema_extra={"additionalProperties": False},
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _suggest_known_names(cls, fields: Any, info: ValidationInfo) -> Any:
        if info.context is KEEP_UNKNOWN_FIELDS:
            return fields
        if isinstance(fields, dict) and info.context is FROM_NEWER_VERSION:
            return {name: value for name, value in fields.items() if name in cls.model_fields}
        for name in fields if isinstance(fields, dict) else ():
            if name not in cls.model_fields:
                nearest = difflib.get_close_matches(str(name), cls.model_fields, n=1)
                cure = (
                    f"did you mean {nearest[0]!r}?"
                    if nearest
                    else f"the fields are {', '.join(cls.model_fields)}"
                )
                raise ValueError(f"unknown field {name!r}; {cure}")
        return fields


class ConflictError(ValueError):
    """A field does not go with the others. `field` is the one to change, from its section on."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field
