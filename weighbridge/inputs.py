"""All that a request reads, pinned."""

from collections.abc import Mapping, Sequence
from typing import Any

from weighbridge.request import JobRequest
from weighbridge.storage.snapshot import Snapshot, take_snapshot

Inputs = Mapping[str, Snapshot]
"""By the request's field."""


def pin_inputs(request: JobRequest, allow: Sequence[str] | None) -> Inputs:
    return {
        field: take_snapshot(field, location, allow)
        for field, location in request.locations().items()
        if field != "destination"
    }


def inputs_to_json(inputs: Inputs) -> dict[str, Any]:
    return {field: snapshot.to_json() for field, snapshot in inputs.items()}


def inputs_from_json(pinned: Mapping[str, Any]) -> Inputs:
    return {field: Snapshot.from_json(snapshot) for field, snapshot in pinned.items()}
