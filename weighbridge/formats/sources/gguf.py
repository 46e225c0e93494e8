"""GGUF files as the model that they were made from."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from weighbridge.checkpoint import Checkpoint, Config
from weighbridge.checkpoint.checkpoint import FormatRules
from weighbridge.checkpoint.config import FLOAT_DTYPES
from weighbridge.checkpoint.side_files import donated_files, has_tokenizer
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.formats.containers.gguf.byte_order import check_byte_order
from weighbridge.formats.containers.gguf.parts import holds_gguf, read_parts
from weighbridge.formats.layouts.llama_cpp import diffusion, language
from weighbridge.formats.layouts.llama_cpp.facts import inferred
from weighbridge.formats.layouts.llama_cpp.families.decoder import LanguageFamily
from weighbridge.formats.layouts.llama_cpp.precision import original_dtypes, prevailing_dtype
from weighbridge.formats.layouts.llama_cpp.tokenizer_files import TokenizerMetadata
from weighbridge.formats.schemes.ggml import stored_tensor
from weighbridge.storage.files import MemoryFile
from weighbridge.storage.snapshot import Snapshot

_RULES = FormatRules("none", holds_whole_model=False, holds_all_stop_tokens=False)
_LICENCE = re.compile(r"(?i)(licen[cs]e|notice)[^/]*(?<!\.gguf)")


def recognizes(snapshot: Snapshot) -> bool:
    return holds_gguf(snapshot)


def read(snapshot: Snapshot, config_from: Snapshot | None, stored_names: bool) -> Checkpoint:
    """A config or tokenizer that lies beside the file is not trusted to belong to it."""
    parts = read_parts(snapshot)
    tensors = {info.name: stored_tensor(part, info) for part in parts for info in part.tensors}
    if not tensors:
        raise CheckpointError(ErrorCode.MISSING_TENSOR, f"{snapshot.uri} holds no tensors")
    check_byte_order(parts)
    licences = {name: file for name, file in snapshot.files.items() if _LICENCE.fullmatch(name)}
    stored = Checkpoint(snapshot.uri, "gguf", None, tensors, licences, rules=_RULES)
    if stored_names:
        return stored
    given = None
    if config_from is not None:
        given, side_files = donated_files(licences, config_from)
        stored = replace(stored, side_files=side_files)
    model = _restore(stored, parts[0].metadata, given)
    named = str(model.setting("dtype") or model.setting("torch_dtype"))
    dtype = FLOAT_DTYPES.get(named, prevailing_dtype(tensors.values()))
    findings = [*model.findings, *_left_out_towers(snapshot)]
    return replace(model, original_dtypes=original_dtypes(model.tensors, dtype), findings=findings)


def _left_out_towers(snapshot: Snapshot) -> list[Finding]:
    projectors = [name for name in snapshot.files if "mmproj" in name.lower()]
    if not projectors:
        return []
    message = (
        f"{projectors[0]} holds a vision or audio tower. An mmproj file is not read, so this is "
        "the language model alone."
    )
    return [finding("info", FindingCode.TOWER_LEFT_OUT, message)]


def _restore(stored: Checkpoint, metadata: Mapping[str, Any], given: Config | None) -> Checkpoint:
    if any(key.startswith("prism.hadamard.") for key in metadata):
        raise _unsupported(stored, "holds rotated weights, which only their own runtime can use")
    architecture = str(metadata.get("general.architecture", "unnamed"))[:80]
    if family := language.language_family(architecture, stored.tensors):
        if str(metadata.get("general.type")) == "adapter":
            raise _unsupported(stored, "is an adapter, not a model")
        return _language_model(stored, family, metadata, given)
    if found := diffusion.diffusion_family(stored.tensors):
        tensors, config, findings = diffusion.restore_transformer(
            stored.uri, *found, metadata, stored.tensors, given
        )
        return replace(stored, tensors=tensors, config=config, findings=findings, is_diffusers=True)
    known = ", ".join([*language.FAMILIES, "Flux.1, Flux.2, Qwen-Image and Z-Image"])
    raise _unsupported(stored, f"has the architecture {architecture!r}, which is none of {known}")


def _language_model(
    stored: Checkpoint, family: LanguageFamily, metadata: Mapping[str, Any], given: Config | None
) -> Checkpoint:
    tensors, config, findings = language.restore_language_model(
        stored.uri, family, metadata, stored.tensors, given
    )
    embedding = stored.tensors["token_embd.weight"]
    tokenizer = TokenizerMetadata(stored.uri, metadata, embedding.rows)
    if given is None:
        dtype = prevailing_dtype(stored.tensors.values()).name
        config = config | tokenizer.token_ids() | {"dtype": dtype}
        if any(tensor.encoding.quantized for tensor in tensors.values()):
            findings.append(
                inferred("dtype", dtype, "quantized weights do not show the original's")
            )
    files = {} if has_tokenizer(stored.side_files) else tokenizer.files()
    rebuilt = {name: MemoryFile(name, content) for name, content in files.items()}
    return replace(
        stored,
        tensors=tensors,
        config=config,
        side_files={**rebuilt, **stored.side_files},
        findings=findings + tokenizer.findings,
    )


def _unsupported(stored: Checkpoint, what: str) -> CheckpointError:
    return CheckpointError(
        ErrorCode.UNSUPPORTED_FAMILY,
        f"{stored.uri} {what}; the `torch` target with `names` set to `stored` gives its tensors "
        "as they are",
    )
