"""What `weighbridge inspect` says of a checkpoint."""

from weighbridge.contract.document import Document


class InspectedTensor(Document):
    name: str
    shape: tuple[int, ...]
    type: str
    bytes: int | None
    """Null where the type is unknown."""


class TypeShare(Document):
    type: str
    tensors: int
    parameters: int
    bytes: int


class Inspection(Document):
    source: str
    format: str
    family: str | None
    parameters: int
    bytes: int
    types: list[TypeShare]
    """The largest first."""

    tensors: list[InspectedTensor]
    """A GGUF's are under its own names."""

    metadata: dict[str, str | int | float | bool]
    """A GGUF's keys. A list is given by its length."""

    obstacle: str | None
    """Why it cannot be converted as a model, where its headers show that."""
