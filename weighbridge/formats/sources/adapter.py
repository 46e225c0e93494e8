"""Reads a PEFT adapter's folder, and gives the base model with the adapter merged in."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.checkpoint.json_files import read_json_object
from weighbridge.checkpoint.side_files import NOTICE, has_tokenizer, is_tokenizer_file
from weighbridge.contract.file_names import ADAPTER_CARD_NAME, CARD_NAME
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.formats.containers.pytorch.archive import read_archive
from weighbridge.formats.containers.safetensors.header import read_header
from weighbridge.formats.layouts.peft.merging import Merge, merge
from weighbridge.formats.layouts.peft.settings import (
    SETTINGS_NAME,
    Settings,
    read_settings,
    unusable,
)
from weighbridge.storage.files import File, MemoryFile
from weighbridge.storage.snapshot import Snapshot

_WEIGHT_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
_TEMPLATE_NAME = "chat_template.jinja"
_TEMPLATE_FILES = {_TEMPLATE_NAME, "chat_template.json"}
# Those who train on a 4-bit copy of a model merge into the original.
_COPY = re.compile(r"^meta-|(-(unsloth|bnb|4bit|8bit|hf))+$")


def adapter_files(snapshot: Snapshot) -> list[str]:
    """Returns the names of the adapter's weights and of its settings."""
    named = snapshot.named if snapshot.named != SETTINGS_NAME else None
    weights = named or next((name for name in _WEIGHT_NAMES if name in snapshot.files), None)
    if weights and SETTINGS_NAME in snapshot.files:
        return [weights, SETTINGS_NAME]
    inside = sorted(n.partition("/")[0] for n in snapshot.files if n.endswith(f"/{SETTINGS_NAME}"))
    cure = (
        f"name one of its subfolders: {', '.join(inside[:20])}"
        if inside
        else "name a folder that PEFT's `save_pretrained` wrote"
    )
    lacking = SETTINGS_NAME if weights else _WEIGHT_NAMES[0]
    raise unusable(snapshot.uri, f"has no {lacking}; {cure}")


def merge_adapter(base: Checkpoint, snapshot: Snapshot, keeps_tokenizer: bool) -> Merge:
    """The adapter's tokenizer takes the place of the base's, unless that is to be kept."""
    weights, described = (snapshot.files[name] for name in adapter_files(snapshot))
    settings = read_settings(described)
    is_pickle = weights.name.endswith((".bin", ".pt", ".pth"))
    found = read_archive(weights) if is_pickle else read_header(weights)[0]
    tensors: dict[str, Tensor] = {tensor.name: tensor for tensor in found}
    if not tensors:
        raise unusable(weights.uri, "holds no tensors; save it again")
    merged, unadapted = merge(base, snapshot.uri, settings, tensors)
    own = {} if keeps_tokenizer else _own_files(snapshot)
    has_new_tokens = merged.setting("vocab_size", 0) > base.setting("vocab_size", 0)
    lacks_tokens = has_new_tokens and not keeps_tokenizer and not has_tokenizer(own)
    findings = [*base.findings, *_notes(base, snapshot.uri, settings, own, lacks_tokens)]
    side_files = _side_files(base.side_files, own) | _terms(snapshot)
    merged = replace(merged, side_files=side_files, findings=findings)
    return Merge(merged, replace(unadapted, side_files=merged.side_files))


def _own_files(snapshot: Snapshot) -> dict[str, File]:
    return {
        name: file
        for name, file in snapshot.files.items()
        if is_tokenizer_file(name) or name == "generation_config.json"
    }


def _terms(snapshot: Snapshot) -> dict[str, File]:
    """The adapter's card and licence hold for the result too, beside the base's."""
    return {
        ADAPTER_CARD_NAME if name == CARD_NAME else f"{name}.adapter": file
        for name, file in snapshot.files.items()
        if name == CARD_NAME or NOTICE.fullmatch(name)
    }


def _side_files(of_base: Mapping[str, File], own: Mapping[str, File]) -> dict[str, File]:
    """Two vocabularies are never mixed. The chat template is the adapter's, if it has one."""
    outdated = {SETTINGS_NAME}
    if has_tokenizer(own):
        outdated |= set(filter(is_tokenizer_file, of_base)) - _TEMPLATE_FILES
    if _TEMPLATE_FILES & own.keys():
        outdated |= _TEMPLATE_FILES
    elif _template_in_config(own):
        outdated.add(_TEMPLATE_NAME)
    files = {name: file for name, file in of_base.items() if name not in outdated} | dict(own)
    is_lost = _TEMPLATE_NAME not in files and not _template_in_config(files)
    if is_lost and isinstance(template := _template_in_config(of_base), str):
        files[_TEMPLATE_NAME] = MemoryFile(_TEMPLATE_NAME, template.encode(errors="replace"))
    return files


def _template_in_config(files: Mapping[str, File]) -> object:
    file = files.get("tokenizer_config.json")
    return file and read_json_object(file).get("chat_template")


def _notes(
    base: Checkpoint, uri: str, settings: Settings, own: Mapping[str, File], lacks_tokens: bool
) -> Iterator[Finding]:
    taken = f" These files are the adapter's: {', '.join(sorted(own))}." if own else ""
    yield finding("info", FindingCode.ADAPTER_MERGED, f"{uri} is merged into {base.uri}.{taken}")
    if lacks_tokens:
        message = (
            f"{uri} adds tokens, and has no tokenizer that knows them; save the one that it was "
            "trained with beside it."
        )
        yield finding("warn", FindingCode.TOKENIZER_MISSING, message)
    trained_on = re.fullmatch(r"[\w.-]+/([\w.-]+)", settings.base_model_name_or_path or "")
    given = re.fullmatch(r"hf://[^/]+/([^/@]+)(@[^/]*)?/?", base.uri)
    if trained_on and given and len({_COPY.sub("", n[1].lower()) for n in (trained_on, given)}) > 1:
        message = (
            f"{uri} was trained on {trained_on[0]}, and is merged into {base.uri}. Their shapes "
            "agree, but it learned nothing of these weights unless they are the same."
        )
        yield finding("warn", FindingCode.OTHER_BASE_MODEL, message)
