"""Checks the files beside the weights that a loader needs, other than the tokenizer's."""

from collections.abc import Iterator
from typing import Any

from weighbridge.checkpoint import Checkpoint
from weighbridge.families.class_facts import facts_of
from weighbridge.formats.documents import read_json_object
from weighbridge.formats.embedder import MODULES_NAME, read_embedder
from weighbridge.quality.checks import finding
from weighbridge.quality.differences import describe, differences
from weighbridge.report import Finding

# Each file's settings may also stand in processor_config.json, under this key.
_SETTINGS_FILES = {
    "sentence_bert_config.json": None,
    "config_sentence_transformers.json": None,
    "processor_config.json": None,
    "video_preprocessor_config.json": "video_processor",
}
_NO_EFFECT = ("__version__", "processor_class", "model_type", "auto_map")
_COMPARED_ELSEWHERE = ("image_processor", "video_processor", "feature_extractor", "audio_processor")


def check_side_files(candidate: Checkpoint, reference: Checkpoint | None) -> list[Finding]:
    """Raises a `CheckpointError` if a file cannot be read, or names another that is missing."""
    read_embedder(candidate.side_files)
    findings = list(_missing_code(candidate))
    if reference:
        findings += [
            *_compare_embedders(reference, candidate),
            *_compare_files(reference, candidate),
        ]
    return findings


def _missing_code(checkpoint: Checkpoint) -> Iterator[Finding]:
    classes = (checkpoint.config or {}).get("auto_map")
    named = map(str, classes.values()) if isinstance(classes, dict) else ()
    # A class after `repository--` lives elsewhere.
    files = {f"{name.partition('.')[0]}.py" for name in named if "--" not in name}
    for name in sorted(files - checkpoint.side_files.keys()):
        message = (
            f"config.json's `auto_map` calls for {name}, which is missing, so loading with "
            "`trust_remote_code` fails; copy it over."
        )
        yield finding("warn" if facts_of(checkpoint) else "fail", "missing_side_file", message)


def _compare_embedders(reference: Checkpoint, candidate: Checkpoint) -> Iterator[Finding]:
    theirs, ours = read_embedder(reference.side_files), read_embedder(candidate.side_files)
    if theirs is None:
        return
    if ours is None:
        message = (
            f"{MODULES_NAME} is missing, so sentence-transformers would pool by its own default; "
            "copy it over, with the folders that it names."
        )
        yield finding("fail", "missing_side_file", message)
        return
    steps = [[(module.kind, module.settings) for module in each] for each in (ours, theirs)]
    if steps[0] != steps[1]:
        message = f"The embedder's modules are {steps[0]}, and not {steps[1]}; copy them over."
        yield finding("fail", "side_file_differs", message)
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
            yield finding("warn", "side_file_differs", message)


def _compare_files(reference: Checkpoint, candidate: Checkpoint) -> Iterator[Finding]:
    for name in _SETTINGS_FILES:
        theirs, ours = _settings(reference, name), _settings(candidate, name)
        if theirs and ours is None:
            message = f"{name} is missing, so its settings fall back to defaults; copy it over."
            yield finding("warn", "missing_side_file", message)
        # A newer library writes out defaults that the reference leaves unsaid.
        elif changes := [d for d in differences(theirs or {}, ours or {}) if d.theirs is not None]:
            message = f"{name} differs from the reference's ({describe(changes)}); is this meant?"
            yield finding("warn", "side_file_differs", message)


def _settings(checkpoint: Checkpoint, name: str) -> dict[str, Any] | None:
    files, key = checkpoint.side_files, _SETTINGS_FILES[name]
    settings = read_json_object(files[name]) if name in files else None
    if key and "processor_config.json" in files:
        settings = read_json_object(files["processor_config.json"]).get(key, settings)
    if not isinstance(settings, dict):
        return None
    return {k: v for k, v in settings.items() if k not in (*_NO_EFFECT, *_COMPARED_ELSEWHERE)}
