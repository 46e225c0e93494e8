"""Finds which GGUF files of a location are the model, and reads their headers as one."""

import re
from collections import Counter

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.formats.containers.gguf.header import MAGIC, Header, damaged, read_header
from weighbridge.formats.containers.safetensors.shards import shard_file
from weighbridge.storage.parallel import Pool
from weighbridge.storage.snapshot import Snapshot

_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
# Vision projectors and importance matrices are published beside the model.
_COMPANION = re.compile(r"(?i)(^|[/._-])mmproj|(^|/)imatrix[^/]*$|\.imatrix\.gguf$")
_MAX_LISTED = 40


def holds_gguf(snapshot: Snapshot) -> bool:
    """A file that is named may have any name, as Ollama's blobs do."""
    if not snapshot.named:
        return any(_is_gguf(name) for name in snapshot.files)
    file = snapshot.files[snapshot.named]
    return _is_gguf(file.name) or file.read(0, min(file.size, len(MAGIC))) == MAGIC


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def read_parts(snapshot: Snapshot) -> list[Header]:
    """In order. Only the first has the model's metadata."""
    name = snapshot.named or _choose(snapshot)
    files = [shard_file(snapshot, part, name) for part in _all_parts(name)]
    with Pool(files[0].remote) as pool:
        parts = list(pool.map(read_header, files))
    _check_split(parts)
    for tensor, count in Counter(t.name for part in parts for t in part.tensors).most_common(1):
        if count > 1:
            raise damaged(files[0], f"the tensor {tensor} appears twice")
    return parts


def _first_part(name: str) -> str:
    return _PART.sub(r"\g<stem>-00001-of-\g<count>\g<suffix>", name)


def _all_parts(name: str) -> list[str]:
    part = _PART.fullmatch(name)
    if not part or not int(part["count"]):
        return [name]
    numbers = range(1, int(part["count"]) + 1)
    return [f"{part['stem']}-{n:05}-of-{part['count']}{part['suffix']}" for n in numbers]


def _choose(snapshot: Snapshot) -> str:
    found = sorted({_first_part(name) for name in snapshot.files if _is_gguf(name)})
    models = [name for name in found if not _COMPANION.search(name)] or found
    if len(models) > 1:
        more = f", and {len(models) - _MAX_LISTED} more" if len(models) > _MAX_LISTED else ""
        raise CheckpointError(
            ErrorCode.AMBIGUOUS_SOURCE,
            f"{snapshot.uri} holds {len(models)} GGUF models; name the file that you mean: "
            f"{', '.join(models[:_MAX_LISTED])}{more}",
        )
    return models[0]


def _check_split(parts: list[Header]) -> None:
    total = sum(len(part.tensors) for part in parts)
    for index, part in enumerate(parts):
        number, count, tensors = (
            part.metadata.get(f"split.{key}", 0) for key in ("no", "count", "tensors.count")
        )
        if not all(type(value) is int for value in (number, count, tensors)):
            raise damaged(part.file, "its `split` keys are not integers")
        # A file that llama-gguf-split has merged keeps the keys, with a count of zero.
        if len(parts) == 1 and count <= 1:
            return
        if (number, count) != (index, len(parts)):
            raise CheckpointError(
                ErrorCode.MISSING_SHARD,
                f"{part.file.uri} says that it is part {number + 1} of {count or 1}, and its name "
                "does not; keep all parts together, named NAME-00001-of-0000N.gguf",
            )
    for part in parts:
        if (tensors := part.metadata.get("split.tensors.count")) != total:
            raise CheckpointError(
                ErrorCode.MISSING_TENSOR,
                f"{part.file.uri} is part of a model of {tensors} tensors, and the parts hold "
                f"{total}; they may come from different revisions, so download them again",
            )
