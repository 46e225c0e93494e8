"""Which files travel with the weights, and where the config comes from."""

import re
from collections.abc import Mapping
from dataclasses import replace

from weighbridge.checkpoint.checkpoint import CONFIG_NAME, Checkpoint, Config
from weighbridge.checkpoint.config import split_quantization
from weighbridge.checkpoint.json_files import read_json_object
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.file_names import MANIFEST_NAME, REPORT_NAME
from weighbridge.storage.files import File
from weighbridge.storage.snapshot import Snapshot

_WEIGHTS = re.compile(
    r"(?i).*\.(safetensors|bin|pt|pth|ckpt|gguf|onnx|onnx_data|h5|msgpack|ot|tflite|npz|nemo|pkl"
    r"|distcp|swizzled)(\.index(\.\w+)?\.json)?|consolidated\..*"
)
# Their weights are no copies: embedders' last layers, and speech models' codecs and voices.
_OTHER_PARTS = re.compile(
    r"(\d_(Dense|LayerNorm|WeightedLayerPooling)|(speech|audio)_tokenizer)/"
    r"|(sparse_linear|colbert_linear|spk_dict)\.pt$"
)
# They describe the stored weights, which change.
_OUTDATED = {
    CONFIG_NAME,
    MANIFEST_NAME,
    REPORT_NAME,
    "hf_quant_config.json",
    "quant_config.json",
    "quantize_config.json",
    "quantization_config.json",
    "recipe.yaml",
}
# Where there is no config.json, this alone says what model Mistral's own files hold.
NATIVE_CONFIG = "params.json"
_TOKENIZER = re.compile(
    r"tokenizer.*\.(json|model(\.v\d+)?)|tekken\.json|vocab\.(json|txt)|merges\.txt|.*\.tiktoken"
    r"|(special_tokens_map|added_tokens)\.json|chat_template\.(jinja|json)|s[\w.]*piece[\w.]*\.model"
    r"|\w+\.spm"
)
NOTICE = re.compile(r"(?i)(licen[cs]e|notice|copying|use.policy)[^/]*")
_DESCRIBES_MODEL = re.compile(r"(?i)\w+_config\.json|(licen[cs]e|notice).*")
_VOCABULARIES = re.compile(r"tokenizer\.(json|model)|tekken\.json|vocab\.\w+|.*piece.*\.model")


def is_tokenizer_file(name: str) -> bool:
    return "/" not in name and bool(_TOKENIZER.fullmatch(name))


def is_part_of_model(name: str) -> bool:
    """Returns False for such files as a model card, a licence or a report."""
    return name.endswith(CONFIG_NAME) or bool(_WEIGHTS.fullmatch(name)) or is_tokenizer_file(name)


def has_tokenizer(side_files: Mapping[str, File]) -> bool:
    return any(_VOCABULARIES.fullmatch(name) for name in side_files)


def select_side_files(snapshot: Snapshot) -> dict[str, File]:
    """Beside a file that was named alone, only files that surely belong to a model are taken."""
    folders_with_weights = {
        name.partition("/")[0] for name in snapshot.files if "/" in name and _is_stored_model(name)
    }
    outdated = _OUTDATED | ({NATIVE_CONFIG} if CONFIG_NAME in snapshot.files else set())
    return {
        name: file
        for name, file in snapshot.files.items()
        if _OTHER_PARTS.match(name)
        or (
            name not in outdated
            and not _WEIGHTS.fullmatch(name)
            and name.partition("/")[0] not in folders_with_weights
            and (not snapshot.named or is_tokenizer_file(name) or _DESCRIBES_MODEL.fullmatch(name))
        )
    }


def _is_stored_model(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(name)) or name.endswith((REPORT_NAME, ".sqlite", ".sqlite3"))


def read_config(snapshot: Snapshot) -> Config | None:
    file = snapshot.files.get(CONFIG_NAME)
    return read_json_object(file) if file else None


def donated_files(
    side_files: Mapping[str, File], donor: Snapshot
) -> tuple[Config, dict[str, File]]:
    """Returns the config of `config_from`, and the side files with its tokenizer in place."""
    config = read_config(donor)
    if config is None:
        raise RequestError(
            ErrorCode.INVALID_REQUEST, f"config_from: {donor.uri} has no {CONFIG_NAME}"
        )
    # How the donor's own weights are stored says nothing of ours.
    config, _ = split_quantization(config)
    given = {
        name: file
        for name, file in select_side_files(donor).items()
        if _TOKENIZER.fullmatch(name) or re.fullmatch(r"\w+_config\.json|\w+\.py", name)
    }
    side_files = {name: file for name, file in side_files.items() if name != NATIVE_CONFIG}
    if has_tokenizer(given):
        side_files = {n: file for n, file in side_files.items() if not _TOKENIZER.fullmatch(n)}
    return config, {**side_files, **given}


def with_config_from(checkpoint: Checkpoint, donor: Snapshot | None) -> Checkpoint:
    if donor is None:
        return checkpoint
    config, side_files = donated_files(checkpoint.side_files, donor)
    return replace(checkpoint, config=config, side_files=side_files)
