"""Writes a checkpoint's small files into a folder, where the stock loaders can read them."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from weighbridge.checkpoint.checkpoint import CONFIG_NAME, Checkpoint
from weighbridge.checkpoint.embedder import EMBEDDER_SETTINGS_NAME
from weighbridge.checkpoint.side_files import is_tokenizer_file

GENERATION_FILES = ("generation_config.json",)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def stock_settings(value: Any) -> Any:
    """Drops the settings that make transformers fetch or import code, such as attention kernels."""
    if not isinstance(value, dict):
        return value
    return {
        key: stock_settings(inner)
        for key, inner in value.items()
        if key == "_class_name"
        or (key != "auto_map" and not key.startswith("_") and "_implementation" not in key)
    }


@contextmanager
def small_files_folder(checkpoint: Checkpoint, with_tokenizer: bool = False) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="weighbridge-") as folder:
        if checkpoint.config is not None:
            Path(folder, CONFIG_NAME).write_text(json.dumps(stock_settings(checkpoint.config)))
        for name, file in checkpoint.side_files.items():
            is_settings = name in (*GENERATION_FILES, *PROCESSOR_FILES, EMBEDDER_SETTINGS_NAME)
            if is_settings or (with_tokenizer and is_tokenizer_file(name)):
                Path(folder, name).write_bytes(file.read_all().removeprefix(b"\xef\xbb\xbf"))
        yield Path(folder)
