"""Checks the files beside the weights that a loader needs, other than the tokenizer's."""

import re
from collections.abc import Iterator
from typing import Any

from weighbridge.checkpoint import Checkpoint
from weighbridge.checkpoint.embedder import EMBEDDER_SETTINGS_NAME, MODULES_NAME, read_embedder
from weighbridge.checkpoint.json_files import read_json_object
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.quality.differences import describe, differences
from weighbridge.quality.own_code import check_own_code
from weighbridge.quality.vocabulary import Vocabulary

_PROMPTS_NAME = "config_sentence_transformers.json"
# Each file's settings may also stand in processor_config.json, under this key.
_SETTINGS_FILES = {
    EMBEDDER_SETTINGS_NAME: None,
    _PROMPTS_NAME: None,
    "processor_config.json": None,
    "video_preprocessor_config.json": "video_processor",
}
# Loaders look for these by themselves, and do without them or fail only when they are used.
_FOUND_BY_NAME = re.compile(
    r"additional_chat_templates/.*\.jinja|\w+_tokenizer/.*\.(json|txt|model|safetensors)"
    r"|\w+\.(spm|pt|tiktoken)|tiktoken\.model"
)
_PROCESSOR_TEMPLATES = {"chat_template.json", "chat_template.jinja"}
_NO_EFFECT = ("__version__", "processor_class", "model_type", "auto_map")
_COMPARED_ELSEWHERE = ("image_processor", "video_processor", "feature_extractor", "audio_processor")


def check_side_files(candidate: Checkpoint, reference: Checkpoint | None) -> list[Finding]:
    """Raises a `CheckpointError` if a file cannot be read, or names another that is missing."""
    read_embedder(candidate.side_files)
    findings = [*check_own_code(candidate, reference), *_left_over_adapter(candidate)]
    if reference:
        findings += [
            *_lost_files(reference, candidate),
            *_compare_embedders(reference, candidate),
            *_compare_files(reference, candidate),
        ]
    return findings


def _left_over_adapter(checkpoint: Checkpoint) -> Iterator[Finding]:
    if "adapter_config.json" in checkpoint.side_files:
        message = (
            "adapter_config.json lies beside whole weights, so where PEFT is installed, "
            "transformers takes the folder for an adapter; delete that file."
        )
        yield finding("warn", FindingCode.TRANSFORMERS_MISREADS, message)


def _lost_files(reference: Checkpoint, candidate: Checkpoint) -> Iterator[Finding]:
    lost = reference.side_files.keys() - candidate.side_files.keys()
    needed = sorted(filter(_FOUND_BY_NAME.fullmatch, lost))
    # A processor does not read the template in the tokenizer's settings.
    if "chat_template.json" in lost and _PROCESSOR_TEMPLATES.isdisjoint(candidate.side_files):
        needed.append("chat_template.json")
    if needed:
        others = f", and {len(needed) - 1} more such files" * (len(needed) > 1)
        message = f"The reference has {needed[0]}{others}, which its loaders read; copy it over."
        is_noted = candidate.format.startswith("gguf")  # It has no place for them.
        yield finding("info" if is_noted else "warn", FindingCode.MISSING_SIDE_FILE, message)


def _compare_embedders(reference: Checkpoint, candidate: Checkpoint) -> Iterator[Finding]:
    theirs, ours = read_embedder(reference.side_files), read_embedder(candidate.side_files)
    if theirs is None:
        return
    if ours is None:
        message = (
            f"{MODULES_NAME} is missing, so sentence-transformers would pool by its own default; "
            "copy it over, with the folders that it names."
        )
        yield finding("fail", FindingCode.MISSING_SIDE_FILE, message)
        return
    steps = [[(module.kind, module.settings) for module in each] for each in (ours, theirs)]
    if steps[0] != steps[1]:
        message = f"The embedder's modules are {steps[0]}, and not {steps[1]}; copy them over."
        yield finding("fail", FindingCode.SIDE_FILE_DIFFERS, message)
        return
    for first, second in zip(theirs, ours, strict=True):
        if (
            first.weights
            and second.weights
            and first.weights.read_all() != second.weights.read_all()
        ):
            message = (
                f"{second.weights.name} differs from the reference's; check that this is meant."
            )
            yield finding("warn", FindingCode.SIDE_FILE_DIFFERS, message)


def _compare_files(reference: Checkpoint, candidate: Checkpoint) -> Iterator[Finding]:
    for name in _SETTINGS_FILES:
        theirs, ours = _settings(reference, name), _settings(candidate, name)
        if theirs and ours is None:
            message = f"{name} is missing, so its settings fall back to defaults; copy it over."
            yield finding("warn", FindingCode.MISSING_SIDE_FILE, message)
        # A newer library writes out defaults that the reference leaves unsaid.
        elif changes := [d for d in differences(theirs or {}, ours or {}) if d.theirs is not None]:
            message = f"{name} differs from the reference's ({describe(changes)}); is this meant?"
            yield finding("warn", FindingCode.SIDE_FILE_DIFFERS, message)


def _settings(checkpoint: Checkpoint, name: str) -> dict[str, Any] | None:
    files, key = checkpoint.side_files, _SETTINGS_FILES[name]
    settings = read_json_object(files[name]) if name in files else None
    if key and "processor_config.json" in files:
        settings = read_json_object(files["processor_config.json"]).get(key, settings)
    if not isinstance(settings, dict):
        return None
    if name == EMBEDDER_SETTINGS_NAME:  # Newer versions keep these in the tokenizer's files.
        length = Vocabulary(checkpoint).settings.get("model_max_length")
        settings = {"max_seq_length": length, "do_lower_case": False} | settings
    elif name == _PROMPTS_NAME:
        settings["default_prompt_name"] = settings.get("default_prompt_name") or ""
    return {k: v for k, v in settings.items() if k not in (*_NO_EFFECT, *_COMPARED_ELSEWHERE)}
