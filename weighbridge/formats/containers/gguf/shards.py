"""Finds which GGUF files of a location are the model, and reads their headers as one."""

import re
from collections import Counter

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.formats.containers.gguf.header import Header, damaged, read_header
from weighbridge.formats.containers.safetensors.shards import shard_file
from weighbridge.storage.parallel import Pool
from weighbridge.storage.snapshot import Snapshot

_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
# Vision projectors and importance matrices are published beside the model.
_PROJECTOR = re.compile(r"(?i)(^|[/._-])mmproj")
_COMPANION = re.compile(_PROJECTOR.pattern + r"|(^|/)imatrix[^/]*$|\.imatrix\.gguf$")
_MAX_LISTED = 40


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def read_headers(snapshot: Snapshot) -> list[Header]:
    """Returns the shards' headers in order. Only the first has the model's metadata."""
    name = snapshot.named or _choose(snapshot)
    files = [shard_file(snapshot, shard, name) for shard in _all_shards(name)]
    with Pool(files[0].remote) as pool:
        headers = list(pool.map(read_header, files))
    _check_split(headers)
    for tensor, count in Counter(t.name for each in headers for t in each.tensors).most_common(1):
        if count > 1:
            raise damaged(files[0], f"the tensor {tensor} appears twice")
    return headers


def _all_shards(name: str) -> list[str]:
    shard = _SHARD.fullmatch(name)
    if not shard or not int(shard["count"]):
        return [name]
    numbers = range(1, int(shard["count"]) + 1)
    return [f"{shard['stem']}-{n:05}-of-{shard['count']}{shard['suffix']}" for n in numbers]


def _models_in(snapshot: Snapshot) -> list[str]:
    first_shard = r"\g<stem>-00001-of-\g<count>\g<suffix>"
    found = sorted({_SHARD.sub(first_shard, name) for name in snapshot.files if is_gguf(name)})
    return [name for name in found if not _COMPANION.search(name)] or found


def _choose(snapshot: Snapshot) -> str:
    models = _models_in(snapshot)
    if len(models) > 1:
        more = f", and {len(models) - _MAX_LISTED} more" if len(models) > _MAX_LISTED else ""
        raise CheckpointError(
            ErrorCode.AMBIGUOUS_SOURCE,
            f"{snapshot.uri} holds {len(models)} GGUF models; name the file that you mean: "
            f"{', '.join(models[:_MAX_LISTED])}{more}",
        )
    return models[0]


def read_projector(snapshot: Snapshot, model: Header) -> Header | None:
    """Returns the header of the model's `mmproj` file, the most exact one if there are several."""
    names = [name for name in snapshot.files if is_gguf(name) and _PROJECTOR.search(name)]
    if not (names := [name for name in names if snapshot.files[name] is not model.file]):
        return None
    with Pool(model.file.remote) as pool:
        headers = list(pool.map(read_header, [snapshot.files[n] for n in names[:_MAX_LISTED]]))
    # A folder may hold several models, whose towers have the same shapes.
    own = [each for each in headers if _model_name(each) == _model_name(model)]
    if not own and len(_models_in(snapshot)) == len(set(map(_model_name, headers))) == 1:
        own = headers
    if not own:
        raise CheckpointError(
            ErrorCode.AMBIGUOUS_SOURCE,
            f"{names[0]} does not have the `general.name` of {model.file.name}; if they belong "
            "together, put the two into a folder of their own",
        )
    return max(own, key=lambda each: (each.file.size, "bf16" in each.file.name.lower()))


def _model_name(header: Header) -> str:
    return str(header.metadata.get("general.name", "")).lower()


def _check_split(headers: list[Header]) -> None:
    total = sum(len(header.tensors) for header in headers)
    for index, header in enumerate(headers):
        keys = ("split.no", "split.count", "split.tensors.count")
        number, count, tensors = (header.metadata.get(key, 0) for key in keys)
        if not all(type(value) is int for value in (number, count, tensors)):
            raise damaged(header.file, "its `split` keys are not integers")
        # A file that llama-gguf-split has merged keeps the keys, with a count of zero.
        if len(headers) == 1 and count <= 1:
            return
        if (number, count) != (index, len(headers)):
            raise CheckpointError(
                ErrorCode.MISSING_SHARD,
                f"{header.file.uri} says that it is part {number + 1} of {count or 1}, and its "
                "name does not; keep all parts together, named NAME-00001-of-0000N.gguf",
            )
    for header in headers:
        if (tensors := header.metadata.get("split.tensors.count")) != total:
            raise CheckpointError(
                ErrorCode.MISSING_TENSOR,
                f"{header.file.uri} is part of a model of {tensors} tensors, and the parts hold "
                f"{total}; they may come from different revisions, so download them again",
            )
