"""Reads Mistral's own safetensors files as the model that transformers would have."""

from collections.abc import Mapping
from dataclasses import replace

from weighbridge.checkpoint import Checkpoint
from weighbridge.checkpoint.checkpoint import FormatRules
from weighbridge.checkpoint.json_files import read_json_object
from weighbridge.checkpoint.side_files import NATIVE_CONFIG
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import finding
from weighbridge.families.experts import stack_experts
from weighbridge.formats.layouts.detection import decode_layout
from weighbridge.formats.layouts.mistral import config, names
from weighbridge.formats.layouts.mistral.tekken import TEKKEN_NAME, tokenizer_files
from weighbridge.storage.files import File


def is_native(stored: Checkpoint, files: Mapping[str, File]) -> bool:
    """Meta's own files have the same names, but give no `hidden_dim`."""
    file = files.get(NATIVE_CONFIG) if names.MARK in stored.tensors else None
    return file is not None and "hidden_dim" in read_json_object(file)


def restore(stored: Checkpoint, files: Mapping[str, File]) -> Checkpoint:
    """A config.json beside the weights describes the same model, so it is kept if there is one."""
    file = files[NATIVE_CONFIG]
    params = config.parse_params(file.uri, read_json_object(file))
    settings = stored.config or config.config_of(params, stored.tensors[names.MARK].dtype.name)
    settings = settings | {"quantization_config": config.quantization_of(params)}
    side_files = {name: each for name, each in stored.side_files.items() if name != NATIVE_CONFIG}
    if TEKKEN_NAME in side_files and "tokenizer.json" not in side_files:
        side_files = tokenizer_files(side_files[TEKKEN_NAME]) | side_files
    tensors = names.renamed(stored.uri, stored.tensors, params)
    model = decode_layout(
        replace(stored, config=settings, tensors=tensors, side_files=side_files), {}
    )
    message = f"{stored.uri} is in Mistral's own form, and is read under transformers' names."
    if unread := [] if stored.config else params.unread():
        message += (
            f" config.json has no counterpart of {', '.join(key[:80] for key in unread[:10])}, so "
            "the model may behave differently; `config_from` gives it the right one."
        )
    note = finding("warn" if unread else "info", FindingCode.FROM_NATIVE_FILES, message)
    # Its own config lists modules under its own names, and no stock loader gets to see it.
    findings = [each for each in model.findings if each.code != FindingCode.CONFIG_MISMATCH]
    native = replace(
        model,
        format="mistral",
        tensors=names.with_halved_heads(stored.uri, model.tensors, params),
        findings=[*findings, note],
        undecoded=None,
        rules=FormatRules("none"),
    )
    return stack_experts(native)
