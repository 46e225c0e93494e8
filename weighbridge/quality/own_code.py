"""Checks that the code which a checkpoint names is there. The code is read, and never run."""

import re
from collections.abc import Iterator
from typing import Any

from weighbridge.checkpoint import CONFIG_NAME, Checkpoint
from weighbridge.checkpoint.json_files import read_json_object
from weighbridge.checkpoint.small_files import PROCESSOR_FILES
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.class_facts import facts_of

# These are the imports that transformers follows.
_RELATIVE_IMPORT = re.compile(rb"(?m)^[ \t]*(?:from|import)[ \t]+\.(\w+)(?=\s)")
_MAX_CODE_BYTES = 1 << 22


def check_own_code(candidate: Checkpoint, reference: Checkpoint | None) -> Iterator[Finding]:
    has_stock_class = facts_of(candidate) is not None
    for name, caller in _called_files(candidate).items():
        if name not in candidate.side_files:
            message = (
                f"{caller} calls for {name}, which is missing, so loading with "
                "`trust_remote_code` fails; copy it over."
            )
            yield finding(
                "warn" if has_stock_class else "fail", FindingCode.MISSING_SIDE_FILE, message
            )
    theirs, ours = (each and each.setting("auto_map") for each in (reference, candidate))
    if theirs and not ours and candidate.config is not None:
        message = f"{CONFIG_NAME} has lost the `auto_map` that names the model's own code"
        if has_stock_class:
            yield finding(
                "info", FindingCode.CONFIG_DIFFERS, f"{message}, so the stock class loads it."
            )
        else:
            yield finding(
                "warn", FindingCode.MISSING_SIDE_FILE, f"{message}; copy it over, with the code."
            )


def _called_files(checkpoint: Checkpoint) -> dict[str, str]:
    """Returns each file that the settings name, or that such a file imports, with its caller."""
    files = checkpoint.side_files
    names = ("tokenizer_config.json", *PROCESSOR_FILES)
    settings = {name: read_json_object(files[name]) for name in names if name in files}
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
