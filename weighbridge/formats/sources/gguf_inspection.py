"""A GGUF's headers, for people. Neither an unknown type nor an unknown family stops this."""

from typing import Any

import numpy as np

from weighbridge.contract.inspection import InspectedTensor, Inspection
from weighbridge.formats.containers.gguf.metadata import short_float
from weighbridge.formats.containers.gguf.parts import read_parts
from weighbridge.formats.layouts.llama_cpp.diffusion import diffusion_family
from weighbridge.formats.layouts.llama_cpp.language import language_family
from weighbridge.formats.sources.summary import summarize
from weighbridge.storage.snapshot import Snapshot

_MAX_TEXT = 4096


def inspect(snapshot: Snapshot) -> Inspection:
    parts = read_parts(snapshot)
    infos = {info.name: info for part in parts for info in part.tensors}
    metadata = {key: _shown(value) for key, value in parts[0].metadata.items()}
    family = str(metadata.get("general.architecture", ""))
    obstacle = None
    if language := language_family(family, infos):
        family = language.model_type
    elif diffusion := diffusion_family(infos):
        family = diffusion[0].class_name
    else:
        obstacle = "Its family is not known; `names` set to `stored` gives its tensors as they are."
    for info in infos.values():
        if info.type is None or not info.type.is_weight_type:
            obstacle = f"{info.name} has the ggml type {info.type_id}, which cannot be decoded."
    tensors = (
        InspectedTensor(
            name=info.name,
            shape=info.shape,
            type=info.type.name if info.type else f"unknown ({info.type_id})",
            bytes=info.size,
        )
        for info in infos.values()
    )
    return summarize(snapshot, "gguf", family, tensors, metadata, obstacle)


def _shown(value: Any) -> str | int | float | bool:
    if isinstance(value, list | np.ndarray):
        return f"[{len(value)} items]"
    if isinstance(value, str):
        text = value[:_MAX_TEXT].encode(errors="backslashreplace").decode()
        return text + "..." * (len(value) > _MAX_TEXT)
    return value if isinstance(value, int) else short_float(value)
