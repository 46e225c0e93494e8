"""Checks the files beside the weights that a loader needs, other than the tokenizer's.

A checkpoint's own code is read, and never run.
"""

import re
from collections.abc import Iterator
from typing import Any

from weighbridge.checkpoint import CONFIG_NAME, Checkpoint
from weighbridge.checkpoint.embedder import (
    EMBEDDER_SETTINGS_NAME,
    MODULES_NAME,
    EmbedderModule,
    read_embedder,
)
from weighbridge.checkpoint.small_files import PROCESSOR_FILES
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, Severity, finding
from weighbridge.families.class_facts import facts_of
from weighbridge.quality.differences import describe, differences
from weighbridge.quality.vocabulary import Vocabulary, read_side_file, reading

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

# These are the imports that transformers follows.
_RELATIVE_IMPORT = re.compile(rb"(?m)^[ \t]*(?:from|import)[ \t]+\.(\w+)(?=\s)")
_MAX_CODE_BYTES = 1 << 22


def check_side_files(candidate: Checkpoint, reference: Checkpoint | None) -> list[Finding]:
    """Raises a `CheckpointError` if a file cannot be read, or names another that is missing."""
    _embedder(candidate)
    findings = [*_missing_code(candidate, reference), *_left_over_adapter(candidate)]
    if reference:
        findings += [
            *_lost_files(reference, candidate),
            *_compare_embedders(reference, candidate),
            *_compare_files(reference, candidate),
        ]
    return findings


def _embedder(checkpoint: Checkpoint) -> list[EmbedderModule] | None:
    if (file := checkpoint.side_files.get(MODULES_NAME)) is None:
        return None
    with reading(file):
        return read_embedder(checkpoint.side_files)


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
        others = f", and {len(needed) - 1} more such files" if len(needed) > 1 else ""
        message = f"The reference has {needed[0]}{others}, which its loaders read; copy it over."
        has_room = candidate.rules.holds_whole_model
        yield finding("warn" if has_room else "info", FindingCode.MISSING_SIDE_FILE, message)


def _compare_embedders(reference: Checkpoint, candidate: Checkpoint) -> Iterator[Finding]:
    theirs, ours = _embedder(reference), _embedder(candidate)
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
    for expected, found in ((a.weights, b.weights) for a, b in zip(theirs, ours, strict=True)):
        if expected and found and expected.read_all() != found.read_all():
            message = f"{found.name} differs from the reference's; check that this is meant."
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
    settings = read_side_file(checkpoint, name) if name in files else None
    if key:
        settings = read_side_file(checkpoint, "processor_config.json").get(key, settings)
    if not isinstance(settings, dict):
        return None
    if name == EMBEDDER_SETTINGS_NAME:  # Newer versions keep these in the tokenizer's files.
        length = Vocabulary(checkpoint).settings.get("model_max_length")
        settings = {"max_seq_length": length, "do_lower_case": False} | settings
    elif name == _PROMPTS_NAME:
        settings["default_prompt_name"] = settings.get("default_prompt_name") or ""
    return {k: v for k, v in settings.items() if k not in (*_NO_EFFECT, *_COMPARED_ELSEWHERE)}


def _missing_code(candidate: Checkpoint, reference: Checkpoint | None) -> Iterator[Finding]:
    has_stock_class = facts_of(candidate) is not None
    severity: Severity = "warn" if has_stock_class else "fail"
    for name, caller in _called_files(candidate).items():
        if name not in candidate.side_files:
            message = (
                f"{caller} calls for {name}, which is missing, so loading with "
                "`trust_remote_code` fails; copy it over."
            )
            yield finding(severity, FindingCode.MISSING_SIDE_FILE, message)
    theirs, ours = (each and each.setting("auto_map") for each in (reference, candidate))
    if theirs and not ours and candidate.config is not None:
        lost = f"{CONFIG_NAME} has lost the `auto_map` that names the model's own code"
        if has_stock_class:
            message = f"{lost}, so the stock class loads it."
            yield finding("info", FindingCode.CONFIG_DIFFERS, message)
        else:
            message = f"{lost}; copy it over, with the code."
            yield finding("warn", FindingCode.MISSING_SIDE_FILE, message)


def _called_files(checkpoint: Checkpoint) -> dict[str, str]:
    """Returns each file that the settings name, or that such a file imports, with its caller."""
    files = checkpoint.side_files
    names = ("tokenizer_config.json", *PROCESSOR_FILES)
    settings = {name: read_side_file(checkpoint, name) for name in names}
    waiting = [
        (f"{named.partition('.')[0]}.py", f"`auto_map` in {name}")
        for name, each in {CONFIG_NAME: checkpoint.config or {}, **settings}.items()
        for named in _strings_in(each.get("auto_map"))
        if "--" not in named  # A class after `repository--` lives elsewhere.
    ]
    callers: dict[str, str] = {}
    for name, caller in waiting:
        if name not in callers and (file := files.get(name)):
            code = file.read(0, min(file.size, _MAX_CODE_BYTES))
            waiting += [(f"{each.decode()}.py", name) for each in _RELATIVE_IMPORT.findall(code)]
        callers.setdefault(name, caller)
    return callers


def _strings_in(auto_map: Any) -> Iterator[str]:
    for value in auto_map.values() if isinstance(auto_map, dict) else [auto_map]:
        yield from (e for e in (value if isinstance(value, list) else [value]) if type(e) is str)
