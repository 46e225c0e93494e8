"""Reads a PEFT adapter's folder, and gives the base model with the adapter merged in."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.checkpoint.side_files import has_tokenizer, is_tokenizer_file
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
from weighbridge.storage.files import File
from weighbridge.storage.snapshot import Snapshot

_WEIGHT_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
_BESIDE_TOKENIZER = re.compile(r"chat_template\.(jinja|json)|generation_config\.json")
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
    side_files = dict(base.side_files)
    if has_tokenizer(own):
        side_files = {
            name: file for name, file in side_files.items() if not is_tokenizer_file(name)
        }
    has_new_tokens = merged.setting("vocab_size", 0) > base.setting("vocab_size", 0)
    lacks_tokens = has_new_tokens and not keeps_tokenizer and not has_tokenizer(own)
    findings = [*base.findings, *_notes(base, snapshot.uri, settings, own, lacks_tokens)]
    merged = replace(merged, side_files=side_files | own, findings=findings)
    return Merge(merged, replace(unadapted, side_files=merged.side_files))


def _own_files(snapshot: Snapshot) -> dict[str, File]:
    takes_tokenizer = has_tokenizer(snapshot.files)
    return {
        name: file
        for name, file in snapshot.files.items()
        if _BESIDE_TOKENIZER.fullmatch(name) or (takes_tokenizer and is_tokenizer_file(name))
    }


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
