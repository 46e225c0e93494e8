"""Turns what a user wrote into a request, or into one error that names each wrong field."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import FieldFault, RequestError
from weighbridge.contract.options import ConflictError
from weighbridge.contract.request import JobRequest

MAX_JOB_FILE_BYTES = 1 << 20
_MAX_DEPTH = 32

Location = str | os.PathLike[str]


def parse_request(fields: Any) -> JobRequest:
    if not isinstance(fields, dict):
        raise RequestError(ErrorCode.INVALID_REQUEST, "a job is a mapping with a `source`")
    try:
        return JobRequest.model_validate(fields)
    except ValidationError as error:
        problems, faults = [], []
        for problem in error.errors(include_url=False):
            path = [str(part) for part in problem["loc"]]
            if path[:1] == ["target"]:
                del path[1:2]  # pydantic puts the format's name here
            message = problem["msg"].removeprefix("Value error, ")
            problems.append(f"{'.'.join(path)}: {message}" if path else message)
            if isinstance(cause := problem.get("ctx", {}).get("error"), ConflictError):
                path.append(cause.field)
            if field := ".".join(path):
                faults.append(FieldFault(field, message.removeprefix(f"{field}: ")))
        refusal = RequestError(ErrorCode.INVALID_REQUEST, "; ".join(problems))
        refusal.faults = faults
        raise refusal from None


def request_from_arguments(source: Location, target: Any, fields: Mapping[str, Any]) -> JobRequest:
    """As Python callers spell it: paths may be objects, and a target may be its format's name."""
    target = {"format": target} if isinstance(target, str) else target
    return parse_request(_plain({"source": source, "target": target, **fields}))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def read_job_file(path: Path) -> JobRequest:
    """Reads JSON or YAML. Relative paths inside it start at the working folder."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_JOB_FILE_BYTES + 1)
    except OSError as error:
        raise RequestError(
            ErrorCode.INVALID_REQUEST, f"cannot read {path}: {error.strerror}"
        ) from None
    if len(content) > MAX_JOB_FILE_BYTES:
        raise RequestError(ErrorCode.INVALID_REQUEST, f"{path} is over 1 MiB; is it a job file?")
    try:
        return parse_request(_load(content, is_json=path.suffix.lower() == ".json"))
    except (ValueError, RecursionError, RequestError) as error:
        raise RequestError(ErrorCode.INVALID_REQUEST, f"{path}: {error}") from None


def _load(content: bytes, is_json: bool) -> Any:
    try:
        return json.loads(content)
    except ValueError as error:
        if is_json:
            raise ValueError(f"not valid JSON: {error}") from None
    return load_yaml(content)


def load_yaml(content: bytes) -> Any:
    """Raises `ValueError` for anything but YAML of a bounded size and depth."""
    import yaml

    try:
        _refuse_expansion(content)
        return yaml.safe_load(content)
    except yaml.YAMLError as error:
        raise ValueError(f"not valid YAML: {error}") from None


def _refuse_expansion(content: bytes) -> None:
    """Measures the YAML with its aliases spelt out. Each level of them can multiply its size."""
    import yaml

    size, sizes = 0, dict[str | None, int]()
    unclosed: list[tuple[str | None, int]] = []
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            size += sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = len(event.value) + 1
            size += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            sizes[event.anchor] = MAX_JOB_FILE_BYTES  # An alias inside itself never ends.
            unclosed.append((event.anchor, size))
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = size - before
        if size > MAX_JOB_FILE_BYTES:
            raise ValueError("its aliases make it larger than 1 MiB; write the values out")
        if len(unclosed) > _MAX_DEPTH:
            raise ValueError(f"it is nested over {_MAX_DEPTH} deep; is it a job file?")
