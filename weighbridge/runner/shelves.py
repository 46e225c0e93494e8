"""Keeps what a model has computed, so that a later unit or job need not compute it again."""

import hashlib
import io
import json
from collections.abc import Callable
from typing import Any, Protocol

import torch


class Shelf(Protocol):
    """A shelf holds the results of one model. What it gives back is what it was given."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, content: Callable[[], bytes]) -> None:
        """A shelf that keeps nothing does not ask for the content."""


def key_of(*inputs: Any) -> str:
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


def store(shelf: Shelf, key: str, value: Any) -> None:
    """Stores tensors, numbers and texts, in tuples, lists and dictionaries."""

    def content() -> bytes:
        buffer = io.BytesIO()
        torch.save(value, buffer)
        return buffer.getvalue()

    shelf.put(key, content)


def fetch(shelf: Shelf | None, key: str, device: torch.device) -> Any:
    """Returns what `store` was given, or None."""
    content = shelf.get(key) if shelf else None
    return content and torch.load(io.BytesIO(content), device, weights_only=True)
