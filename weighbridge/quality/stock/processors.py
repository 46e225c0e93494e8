"""Compares how two checkpoints prepare images and sounds."""

import json
from pathlib import Path
from typing import Any

from weighbridge.checkpoint.small_files import PROCESSOR_FILES
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.quality.differences import describe, differences
from weighbridge.runner.faults import CannotRun
from weighbridge.runner.processors import load_feature_extractor, load_image_processor

_NAMES_OF_CLASSES = ("_type", "_class", "auto_map")


def compare_processors(reference: Path, candidate: Path) -> list[Finding]:
    findings, has_loaded = [], False
    for load in (load_image_processor, load_feature_extractor):
        try:
            theirs = load(reference).to_dict()
        except CannotRun:
            continue
        has_loaded = True
        try:
            findings += _compare(theirs, load(candidate).to_dict())
        except CannotRun as obstacle:
            findings += _missing(candidate, str(obstacle))
    if has_loaded or not (reference / PROCESSOR_FILES[0]).exists():
        return findings
    # The class needs its own code, or a library that is not installed.
    if not (candidate / PROCESSOR_FILES[0]).exists():
        return [] if (candidate / PROCESSOR_FILES[1]).exists() else _missing(candidate, "")
    return _compare(
        *(json.loads((f / PROCESSOR_FILES[0]).read_text()) for f in (reference, candidate))
    )


def _missing(candidate: Path, obstacle: str) -> list[Finding]:
    if (candidate / PROCESSOR_FILES[0]).exists():
        message = (
            f"The reference's {PROCESSOR_FILES[0]} loads, but the candidate's fails, as {obstacle}."
        )
        return [finding("fail", FindingCode.INVALID_CONFIG, message)]
    message = (
        f"{PROCESSOR_FILES[0]} is missing, so no processor loads, and the model can be given no "
        "image or sound; copy it over, or save the processor with the model."
    )
    return [finding("fail", FindingCode.MISSING_SIDE_FILE, message)]


def _compare(theirs: dict[str, Any], ours: dict[str, Any]) -> list[Finding]:
    changed = [d for d in differences(theirs, ours) if not d.key.endswith(_NAMES_OF_CLASSES)]
    if not changed:
        return []
    message = f"The processor differs from the reference's ({describe(changed)}); is this meant?"
    return [finding("warn", FindingCode.PROCESSOR_DIFFERS, message)]
