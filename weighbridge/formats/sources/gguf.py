"""Reads GGUF files as the model that they were made from."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.checkpoint import FormatRules
from weighbridge.checkpoint.config import FLOAT_DTYPES
from weighbridge.checkpoint.side_files import donated_files
from weighbridge.checkpoint.views import Reshaped, Transposed
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import finding
from weighbridge.families.experts import stack_experts
from weighbridge.formats.containers.gguf.byte_order import check_byte_order
from weighbridge.formats.containers.gguf.header import MAGIC, Header
from weighbridge.formats.containers.gguf.shards import is_gguf, read_headers, read_projector
from weighbridge.formats.layouts.llama_cpp import diffusion, language, pooling
from weighbridge.formats.layouts.llama_cpp.towers.joining import with_tower
from weighbridge.formats.schemes.ggml import stored_tensor
from weighbridge.storage.parallel import Pool
from weighbridge.storage.snapshot import Snapshot
from weighbridge_kernels import floats
from weighbridge_kernels.dtypes import BF16, F32, DType

_RULES = FormatRules("none", holds_whole_model=False, holds_all_stop_tokens=False)
_SAMPLE_ELEMENTS = 1 << 14
_LICENCE = re.compile(r"(?i)(licen[cs]e|notice)[^/]*(?<!\.gguf)")


def recognizes(snapshot: Snapshot) -> bool:
    """A file that is named may have any name, as Ollama's blobs do."""
    if not snapshot.named:
        return any(map(is_gguf, snapshot.files))
    file = snapshot.files[snapshot.named]
    return is_gguf(file.name) or file.read(0, min(file.size, len(MAGIC))) == MAGIC


def read(snapshot: Snapshot, config_from: Snapshot | None, stored_names: bool) -> Checkpoint:
    """A config or tokenizer that lies beside the file is not trusted to belong to it."""
    headers = read_headers(snapshot)
    tensors = {info.name: stored_tensor(each, info) for each in headers for info in each.tensors}
    if not tensors:
        raise CheckpointError(ErrorCode.MISSING_TENSOR, f"{snapshot.uri} holds no tensors")
    check_byte_order(headers)
    licences = {name: file for name, file in snapshot.files.items() if _LICENCE.fullmatch(name)}
    stored = Checkpoint(snapshot.uri, "gguf", None, tensors, licences, rules=_RULES)
    if stored_names:
        return stored
    given = None
    if config_from is not None:
        given, side_files = donated_files(licences, config_from)
        stored = replace(stored, side_files=side_files)
    prevailing = _prevailing_dtype(tensors.values())
    model = _restore(stored, headers[0].metadata, given, prevailing)
    if not model.is_diffusers:
        model = stack_experts(_with_projector(model, snapshot, headers[0], given))
    named = str(model.setting("dtype") or model.setting("torch_dtype"))
    dtypes = _original_dtypes(model.tensors, FLOAT_DTYPES.get(named, prevailing))
    return replace(model, original_dtypes=dtypes)


def _with_projector(
    model: Checkpoint, snapshot: Snapshot, header: Header, given: Config | None
) -> Checkpoint:
    """A tower that cannot be restored is left out, as the language model works without it."""
    try:
        if (projector := read_projector(snapshot, header)) is None:
            return model
        check_byte_order([projector])
        return with_tower(model, header.metadata, projector, given)
    except CheckpointError as error:
        problem = re.sub(r"; convert .*", "", error.message)
    message = f"The mmproj file is left out, so this is the language model alone: {problem}."
    note = finding("info", FindingCode.TOWER_LEFT_OUT, message)
    return replace(model, findings=[*model.findings, note])


def _restore(
    stored: Checkpoint, metadata: Mapping[str, Any], given: Config | None, dtype: DType
) -> Checkpoint:
    if any(key.startswith("prism.hadamard.") for key in metadata):
        raise _unsupported(stored, "holds rotated weights, which only their own runtime can use")
    architecture = str(metadata.get("general.architecture", "unnamed"))[:80]
    names = {*stored.tensors, *metadata}
    if pooling.scores_repeat_embedding(stored.tensors, metadata):
        names.remove(pooling.SCORES)
    if family := language.language_family(architecture, names):
        if str(metadata.get("general.type")) == "adapter":
            raise _unsupported(stored, "is an adapter, not a model")
        return language.restore(stored, family, metadata, given, dtype.name)
    if found := diffusion.diffusion_family(stored.tensors):
        return diffusion.restore(stored, *found, metadata, given)
    known = ", ".join([*language.FAMILIES, "Flux.1, Flux.2, Qwen-Image and Z-Image"])
    raise _unsupported(stored, f"has the architecture {architecture!r}, which is none of {known}")


def _unsupported(stored: Checkpoint, what: str) -> CheckpointError:
    return CheckpointError(
        ErrorCode.UNSUPPORTED_FAMILY,
        f"{stored.uri} {what}; the `torch` target with `names` set to `stored` gives its tensors "
        "as they are",
    )


def _prevailing_dtype(tensors: Collection[Tensor]) -> DType:
    """Returns the dtype of most weights. Quantized ones count as bfloat16."""
    elements: Counter[DType] = Counter()
    for tensor in tensors:
        if tensor.is_float:
            dtype = BF16 if tensor.encoding.quantized else tensor.dtype
            elements[dtype] += tensor.rows * tensor.cols
    return max(elements, key=elements.__getitem__, default=BF16)


def _original_dtypes(tensors: Mapping[str, Tensor], dtype: DType) -> dict[str, DType]:
    """Returns `dtype` for each small tensor that GGUF widened from it, as its first rows show."""

    def was_widened(tensor: Tensor) -> bool:
        # A transpose that is only begun would go on holding its whole matrix.
        while isinstance(tensor, Reshaped | Transposed):
            tensor = tensor.whole
        values = tensor.read(0, min(tensor.rows, -(-_SAMPLE_ELEMENTS // tensor.cols)))
        return floats.cast(floats.cast(values, dtype), F32).tobytes() == values.tobytes()

    if dtype == F32:
        return {}
    wide = [t for t in tensors.values() if t.dtype == F32 and not t.encoding.quantized]
    with Pool(any(tensor.remote for tensor in wide)) as pool:
        answers = pool.map(was_widened, wide)
        return {t.name: dtype for t, widened in zip(wide, answers, strict=True) if widened}
