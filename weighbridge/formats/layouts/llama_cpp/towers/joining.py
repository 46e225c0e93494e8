"""Joins a language model and the tower of an `mmproj` file into the model that they came from."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.json_files import json_bytes
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import finding
from weighbridge.formats.containers.gguf.header import Header
from weighbridge.formats.containers.gguf.metadata import Metadata
from weighbridge.formats.layouts.llama_cpp import rope
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.formats.layouts.llama_cpp.rules import Renamer
from weighbridge.formats.layouts.llama_cpp.towers import gemma, qwen
from weighbridge.formats.layouts.llama_cpp.towers.pixtral import PIXTRAL
from weighbridge.formats.layouts.llama_cpp.towers.tower import Tower, Whole
from weighbridge.formats.schemes.ggml import reshape, stored_tensor
from weighbridge.storage.files import MemoryFile

TOWERS = {
    "qwen2.5vl_merger": qwen.QWEN2_5_VL,
    "qwen3vl_merger": qwen.QWEN3_VL,
    "gemma3": gemma.GEMMA3,
    "gemma4v": gemma.GEMMA4,
    "pixtral": PIXTRAL,
}
"""The keys are llama.cpp's types of projector."""

_PROCESSOR_NAME = "preprocessor_config.json"
_OF_AUDIO = re.compile(r"(mm\.)?a\.")


def with_tower(
    model: Checkpoint, values: Mapping[str, Any], header: Header, given: Config | None
) -> Checkpoint:
    """`values` is the language model's metadata. Raises if the tower does not go with it."""
    uri, architecture = header.file.uri, str(values["general.architecture"])
    metadata = Metadata(uri, header.metadata, "clip.")
    kind = metadata.text("vision.projector_type", None) or metadata.text("projector_type")
    if (tower := TOWERS.get(kind)) is None or architecture not in tower.wholes:
        problem = f"{uri} holds a tower of the kind {kind[:80]!r}, which is not read for this model"
        raise CheckpointError(ErrorCode.UNSUPPORTED_FAMILY, problem)
    whole = tower.wholes[architecture]
    stored = {info.name: stored_tensor(header, info) for info in header.tensors}
    of_vision = {name: tensor for name, tensor in stored.items() if not _OF_AUDIO.match(name)}
    facts, tensors = _rename(tower, Renamer(uri, whole.model_type, of_vision), metadata, model)
    if given is None or "text_config" not in given:
        text = _text_config(model, tower, whole, Metadata(model.uri, values, f"{architecture}."))
        given = {
            "architectures": [whole.class_name],
            "model_type": whole.model_type,
            **{key: text[key] for key in ("dtype", "tie_word_embeddings") if key in text},
            **_token_ids(model.uri, tower, values),
            **tower.config(facts),
            "text_config": text,
        }
    if len(of_vision) < len(stored):
        given = given | {"audio_config": None}
        message = f"{uri} also holds an audio tower, which is not read."
        facts.findings.append(finding("info", FindingCode.TOWER_LEFT_OUT, message))
    processor = MemoryFile(_PROCESSOR_NAME, json_bytes(tower.processor(facts)))
    return replace(
        model,
        config=given,
        tensors={**_within(whole, model.tensors), **tensors},
        side_files={_PROCESSOR_NAME: processor, **model.side_files},
        findings=[*model.findings, *facts.findings],
    )


def _rename(
    tower: Tower, renamer: Renamer, metadata: Metadata, model: Checkpoint
) -> tuple[Facts, dict[str, Tensor]]:
    renamer.sizes |= {
        "text": model.setting("hidden_size"),
        "hidden": metadata.count("vision.embedding_length"),
        "layers": metadata.count("vision.block_count"),
        "heads": metadata.count("vision.attention.head_count"),
    }
    if renamer.sizes["layers"] > len(renamer.unclaimed):
        raise metadata.invalid("vision.block_count", "is more than there are tensors")
    facts = Facts(metadata, renamer.sizes, renamer.flags)
    if tower.prepare:
        tower.prepare(renamer, facts)
    renamer.apply(tower.outside)
    for layer in range(renamer.sizes["layers"]):
        renamer.apply(tower.layer, f"v.blk.{layer}.", f"{tower.layers_name}.{layer}.")
    return facts, renamer.finish()


def _within(whole: Whole, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    def renamed(name: str) -> str:
        first, _, rest = name.partition(".")
        return (whole.head if first == "lm_head" else whole.body) + rest

    return {renamed(name): reshape(t, t.shape, renamed(name)) for name, t in tensors.items()}


def _text_config(model: Checkpoint, tower: Tower, whole: Whole, metadata: Metadata) -> Config:
    text = {key: value for key, value in (model.config or {}).items() if key != "architectures"}
    if whole.text_type:
        text["model_type"] = whole.text_type
        sections: Config = {"mrope_section": rope.sections_of(Facts(metadata, {}, {}))}
        sections |= {"mrope_interleaved": True} if tower.interleaves_positions else {}
        if "rope_parameters" in text:
            return text | {"rope_parameters": text["rope_parameters"] | sections}
        return rope.as_rope_parameters({"rope_scaling": None, **text}, **sections)
    return text


def _token_ids(uri: str, tower: Tower, values: Mapping[str, Any]) -> dict[str, int]:
    keys = Metadata(uri, values, "tokenizer.ggml.")
    tokens = keys.texts("tokens")
    if lacking := [token for token in tower.tokens.values() if token not in tokens]:
        raise keys.invalid("tokens", f"lacks {lacking[0]}, which stands for a picture")
    return {setting: tokens.index(token) for setting, token in tower.tokens.items()}
