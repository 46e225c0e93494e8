"""Runs the comparison of each part. Importing this loads transformers."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from weighbridge.contract.findings import Finding
from weighbridge.quality.stock import Part, configs
from weighbridge.quality.stock.tokenizers import compare_tokenizers

_COMPARISONS: dict[Part, Callable[[Path, Path], list[Finding]]] = {
    "config": configs.compare_configs,
    "generation": configs.compare_generation_configs,
    "tokenizer": compare_tokenizers,
    "processor": configs.compare_processors,
    "config alone": lambda _, candidate: configs.check_config(candidate),
}


def compare(reference: Path, candidate: Path, parts: Sequence[Part]) -> dict[Part, list[Finding]]:
    return {part: _COMPARISONS[part](reference, candidate) for part in parts}


def main(reference: str, candidate: str, answer: str, *parts: Part) -> None:
    found = compare(Path(reference), Path(candidate), parts)
    Path(answer).write_text(json.dumps({p: [f.model_dump() for f in found[p]] for p in parts}))
