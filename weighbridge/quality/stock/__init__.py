"""Compares two checkpoints' small files as transformers' own classes read them.

Only those classes know which defaults apply, and which old spellings mean the same. They are
asked only about files that differ, or that have no reference. They import torch if they can, so
unless torch is loaded already they run in a process that cannot.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from weighbridge.checkpoint import Checkpoint
from weighbridge.checkpoint.side_files import has_tokenizer, is_tokenizer_file
from weighbridge.checkpoint.small_files import GENERATION_FILES, PROCESSOR_FILES, small_files_folder
from weighbridge.contract.errors import RunError
from weighbridge.contract.findings import Finding
from weighbridge.quality.differences import differences

Part = Literal["config", "generation", "tokenizer", "processor", "config alone"]


_WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from weighbridge.quality.stock import main
main(*sys.argv[1:])
"""
_ONLY_DESCRIBE_STORAGE = ("dtype", "torch_dtype", "transformers_version", "_name_or_path")


def compare_as_loaded(reference: Checkpoint, candidate: Checkpoint) -> dict[Part, list[Finding]]:
    parts = _differing_parts(reference, candidate)
    return _compare_parts(reference, candidate, parts) if parts else {}


def check_config_loads(checkpoint: Checkpoint) -> list[Finding]:
    return _compare_parts(checkpoint, checkpoint, ["config alone"])["config alone"]


def _compare_parts(
    reference: Checkpoint, candidate: Checkpoint, parts: list[Part]
) -> dict[Part, list[Finding]]:
    with (
        small_files_folder(reference, "tokenizer" in parts) as theirs,
        small_files_folder(candidate, "tokenizer" in parts) as ours,
    ):
        if "torch" not in sys.modules:
            return _compare_without_torch(theirs, ours, parts)
        from weighbridge.runner.session import torch_session

        with torch_session():
            return _compare(theirs, ours, parts)


def _compare(theirs: Path, ours: Path, parts: Sequence[Part]) -> dict[Part, list[Finding]]:
    from weighbridge.quality.stock import configs, tokenizers  # They load transformers.

    comparisons: dict[Part, Callable[[Path, Path], list[Finding]]] = {
        "config": configs.compare_configs,
        "generation": configs.compare_generation_configs,
        "tokenizer": tokenizers.compare_tokenizers,
        "processor": configs.compare_processors,
        "config alone": lambda _, folder: configs.check_config(folder),
    }
    return {part: comparisons[part](theirs, ours) for part in parts}


def _differing_parts(reference: Checkpoint, candidate: Checkpoint) -> list[Part]:
    def files_differ(is_wanted: Callable[[str], bool]) -> bool:
        theirs, ours = (
            {name: file.read_all() for name, file in each.side_files.items() if is_wanted(name)}
            for each in (reference, candidate)
        )
        return theirs != ours

    parts: list[Part] = []
    if reference.config is not None and candidate.config is not None:
        changed = differences(reference.config, candidate.config)
        is_same = all(each.key in _ONLY_DESCRIBE_STORAGE for each in changed)
        # A key that is null is not the same as one that is left out, and takes its default.
        if not is_same or _null_paths(reference.config) != _null_paths(candidate.config):
            parts.append("config")
        if parts or files_differ(GENERATION_FILES.__contains__):
            parts.append("generation")
    have_tokenizers = has_tokenizer(reference.side_files) and has_tokenizer(candidate.side_files)
    # The config chooses the tokenizer's class, unless the tokenizer's own settings do.
    keys = ("tokenizer_class", "model_type")
    class_differs = any(reference.setting(key) != candidate.setting(key) for key in keys)
    if have_tokenizers and (files_differ(is_tokenizer_file) or class_differs):
        parts.append("tokenizer")
    if files_differ(PROCESSOR_FILES.__contains__):
        parts.append("processor")
    return parts


def _null_paths(config: dict[str, object]) -> set[str]:
    nested = {key: value for key, value in config.items() if isinstance(value, dict)}
    inner = {f"{key}.{path}" for key, value in nested.items() for path in _null_paths(value)}
    return inner | {key for key, value in config.items() if value is None}


def _compare_without_torch(
    theirs: Path, ours: Path, parts: list[Part]
) -> dict[Part, list[Finding]]:
    answer = ours / "findings.json"
    command = [sys.executable, "-P", "-c", _WITHOUT_TORCH, str(theirs), str(ours), str(answer)]
    done = subprocess.run([*command, *parts], capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise RunError(f"comparing the small files failed ({cause})")
    found = json.loads(answer.read_text())
    return {part: [Finding.model_validate(each) for each in found[part]] for part in parts}


def main(theirs: str, ours: str, answer: str, *parts: Part) -> None:
    """Runs in the process without torch, and writes the findings to the file `answer`."""
    found = _compare(Path(theirs), Path(ours), parts)
    Path(answer).write_text(json.dumps({p: [f.model_dump() for f in found[p]] for p in parts}))
