"""The base of every JSON document that is stored or served."""

from pydantic import BaseModel, ConfigDict


class Document(BaseModel):
    """A document is strict JSON: a figure that is not finite becomes null."""

    model_config = ConfigDict(
        frozen=True,
        ser_json_inf_nan="null",
        json_schema_serialization_defaults_required=True,
        use_attribute_docstrings=True,
    )
