"""Loads what prepares a model's inputs, with transformers' classes and never a model's own code."""

from pathlib import Path
from typing import Any

import transformers

from weighbridge.checkpoint import Checkpoint
from weighbridge.checkpoint.side_files import has_tokenizer
from weighbridge.checkpoint.small_files import small_files_folder
from weighbridge.runner.faults import CannotRun, attempt


def load_tokenizer(*checkpoints: Checkpoint) -> Any:
    """Returns the tokenizer of the first checkpoint that has one."""
    checkpoint = next((each for each in checkpoints if has_tokenizer(each.side_files)), None)
    if checkpoint is None:
        raise CannotRun(f"{checkpoints[0].uri} has no tokenizer")
    with small_files_folder(checkpoint, with_tokenizer=True) as folder:
        return load_tokenizer_from(folder)


def load_tokenizer_from(folder: Path) -> Any:
    return _load(transformers.AutoTokenizer, folder, "tokenizer")


def load_image_processor(folder: Path) -> Any:
    return _load(transformers.AutoImageProcessor, folder, "image processor")


def load_feature_extractor(folder: Path) -> Any:
    return _load(transformers.AutoFeatureExtractor, folder, "feature extractor")


def _load(auto_class: Any, folder: Path, what: str) -> Any:
    try:
        with attempt(f"its {what} does not load"):
            return auto_class.from_pretrained(folder, trust_remote_code=False)
    except CannotRun as obstacle:
        # The folder is temporary, so its path would mean nothing to the reader.
        clause = str(obstacle).replace(f"{folder}/", "").replace(str(folder), "its folder")
        raise CannotRun(clause) from obstacle
