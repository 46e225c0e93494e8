"""Reads how sentence-transformers turns a model's hidden states into one embedding."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weighbridge.checkpoint.json_files import read_json_object
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.storage.files import File

MODULES_NAME = "modules.json"
EMBEDDER_SETTINGS_NAME = "sentence_bert_config.json"
_DENSE_DEFAULTS = {
    "in_features": None,
    "out_features": None,
    "bias": True,
    "activation_function": "torch.nn.modules.activation.Tanh",
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
    "use_residual": False,
}
_MAX_MODULES_BYTES = 1 << 20
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class EmbedderModule:
    kind: str
    """The class's name, such as `Pooling`, `Dense` or `Normalize`."""

    settings: Mapping[str, Any]
    weights: File | None


def read_embedder(side_files: Mapping[str, File]) -> list[EmbedderModule] | None:
    """Returns the modules that follow the transformer, or None if the model is no embedder."""
    file = side_files.get(MODULES_NAME)
    if file is None:
        return None
    try:
        listed = json.loads(file.read(0, min(file.size, _MAX_MODULES_BYTES)))
        modules = [(each["type"].rpartition(".")[2], each["path"] + "/") for each in listed]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        message = f"{file.uri} must list modules, each with a `type` and a `path`; repair it"
        raise CheckpointError(ErrorCode.INVALID_JSON, message) from None
    if not modules or modules[0][0] in ("Pooling", "Dense", "Normalize"):
        message = f"{file.uri} must list the model itself as its first module; copy it over again"
        raise CheckpointError(ErrorCode.INVALID_JSON, message)
    return [_module(side_files, *module) for module in modules if module[0] != "Transformer"]


def _module(side_files: Mapping[str, File], kind: str, folder: str) -> EmbedderModule:
    config = side_files.get(f"{folder}config.json")
    names = (f"{folder}model.safetensors", f"{folder}pytorch_model.bin")
    weights = next((side_files[name] for name in names if name in side_files), None)
    for needs, file, name in (
        (("Pooling", "Dense"), config, f"{folder}config.json"),
        (("Dense",), weights, names[0]),
    ):
        if kind in needs and file is None:
            message = f"{MODULES_NAME} calls for {name}, which is missing; copy it over"
            raise CheckpointError(ErrorCode.MISSING_SIDE_FILE, message)
    settings = read_json_object(config) if config and kind != "Normalize" else {}
    if kind == "Pooling":
        settings = {
            "modes": _pooling_modes(settings),
            "prompt": settings.get("include_prompt", True),
        }
    elif kind == "Dense":
        settings = {key: settings.get(key, default) for key, default in _DENSE_DEFAULTS.items()}
    return EmbedderModule(kind, settings, weights)


def _pooling_modes(settings: Mapping[str, Any]) -> list[str]:
    if named := settings.get("pooling_mode"):
        return list(map(str, named)) if isinstance(named, list) else [str(named)]
    return [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag, mode == "mean")]
