"""Builds a runnable model from a checkpoint, with transformers' classes and never its own code."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from weighbridge.checkpoint import CONFIG_NAME, Checkpoint
from weighbridge.errors import WeighbridgeError
from weighbridge.families.experts import tensors_for_transformers
from weighbridge.families.roles import module_of
from weighbridge.formats.side_files import is_tokenizer_file
from weighbridge.parallel import Pool
from weighbridge.report import Finding
from weighbridge.torch.arrays import load_tensor
from weighbridge.torch.qdq import QdqLinear
from weighbridge_kernels.dtypes import F32


class CannotRun(Exception):
    """Says why a model cannot be run here, as a clause."""


@dataclass(frozen=True)
class Model:
    module: Any
    findings: list[Finding]
    """One that fails means that the weights do not fill the model."""


@contextmanager
def attempt(clause: str) -> Iterator[None]:
    """transformers fails in many ways on a model that it does not know."""
    try:
        yield
    except (WeighbridgeError, CannotRun):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise CannotRun(f"{clause} ({type(error).__name__}: {cause})") from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _stock_settings(value: Any) -> Any:
    """Less the settings that make transformers fetch or import code, such as attention kernels."""
    if not isinstance(value, dict):
        return value
    return {
        key: _stock_settings(inner)
        for key, inner in value.items()
        if key != "auto_map" and not key.startswith("_") and "_implementation" not in key
    }


@contextmanager
def _config_folder(checkpoint: Checkpoint) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="weighbridge-") as folder:
        Path(folder, CONFIG_NAME).write_text(json.dumps(_stock_settings(checkpoint.config)))
        yield Path(folder)


def load_config(checkpoint: Checkpoint) -> Any:
    family = checkpoint.setting("model_type")
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        raise CannotRun(
            f"transformers does not know the family {family!r}, and a checkpoint's own code is "
            "never run"
        )
    with attempt("transformers refuses its config"), _config_folder(checkpoint) as folder:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise CannotRun(f"transformers has no causal language model of the family {family!r}")
    return config


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    with attempt("its tokenizer does not load"), _config_folder(checkpoint) as folder:
        for name, file in checkpoint.side_files.items():
            if is_tokenizer_file(name):
                (folder / name).write_bytes(file.read_all().removeprefix(b"\xef\xbb\xbf"))
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def load_model(checkpoint: Checkpoint, device: torch.device) -> Model:
    """In float32, so that the arithmetic adds no rounding of its own."""
    config = load_config(checkpoint)
    tensors = tensors_for_transformers(checkpoint)
    with Pool(any(tensor.remote for tensor in tensors.values())) as pool:
        state = {name: load_tensor(tensor, F32, pool) for name, tensor in tensors.items()}
    with attempt("transformers cannot build it"):
        model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        if model_class.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()
        module, loading = model_class.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        findings = _unfilled(checkpoint, loading) + _round_inputs(module, checkpoint)
        return Model(module.to(device).eval(), findings)


def _unfilled(checkpoint: Checkpoint, loading: dict[str, Any]) -> list[Finding]:
    wrong = [(name, "missing_tensor", "lacks it") for name in loading["missing_keys"]]
    wrong += [
        (name, "wrong_shape", f"holds {tuple(stored)} in place of {tuple(needed)}")
        for name, stored, needed in loading["mismatched_keys"]
    ]
    findings = [
        Finding(
            severity="fail",
            code=code,
            tensor=name,
            message=f"config.json calls for {name}, and {checkpoint.uri} {problem}",
        )
        for name, code, problem in sorted(wrong)
    ]
    if unused := sorted(loading["unexpected_keys"]):
        message = f"The model does not use {len(unused)} tensors, such as {unused[0]}."
        findings.append(Finding(severity="info", code="unused_tensors", message=message))
    return findings


def _round_inputs(model: Any, checkpoint: Checkpoint) -> list[Finding]:
    modules = dict(model.named_modules())
    unmatched = []
    for name, tensor in checkpoint.tensors.items():
        if tensor.encoding.inputs is None:
            continue
        paths = (module_of(name), f"{model.base_model_prefix}.{module_of(name)}")
        path = next((path for path in paths if type(modules.get(path)) is nn.Linear), None)
        if path:
            model.set_submodule(path, QdqLinear(modules[path], tensor.encoding.inputs))
        else:
            unmatched.append(name)
    if not unmatched:
        return []
    message = (
        f"{len(unmatched)} layers, such as {module_of(unmatched[0])}, ran on their stored weights "
        "but on unrounded inputs: transformers does not keep them as linear layers."
    )
    return [Finding(severity="info", code="inputs_not_rounded", message=message)]
