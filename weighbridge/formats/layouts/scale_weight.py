"""FP8 in the layout of Intel Neural Compressor's DeepSeek example: a bfloat16 scale per tensor."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.checkpoint import FormatRules
from weighbridge.checkpoint.encoding import InputQuantization
from weighbridge.checkpoint.refusals import inconsistent
from weighbridge.families.roles import module_of
from weighbridge.formats.containers.safetensors.writer import small_safetensors
from weighbridge.formats.layouts.layout import Outline, WritableLayout
from weighbridge.formats.layouts.parts import Names, Parts, store_parts
from weighbridge.formats.layouts.runtime_faults import embedding_faults
from weighbridge.formats.schemes.fp8 import KV_ROUNDING, Fp8, largest_code, static_inputs
from weighbridge.storage.storable import storable
from weighbridge.writing.banded import EncodedPart, Pieces
from weighbridge.writing.blueprint import SmallFiles
from weighbridge.writing.engine import Stream
from weighbridge.writing.stored import StoredTensor
from weighbridge_kernels.dtypes import BF16, E4M3

BACKOFF = 0.5
INPUT_BACKOFF = 0.25
_NAMES: Names = {"codes": "weight", "scales": "scale_weight", "input_scale": "scale_input"}


class ScaleWeight(WritableLayout[Fp8]):
    method = name = "scale-weight"
    rules = FormatRules("none", kv_rounding=KV_ROUNDING, faults=embedding_faults)
    markers = (".scale_weight",)
    quantizes_head = True

    def read(self, stored: Checkpoint, declared: Config) -> Iterable[Tensor]:
        parts, scheme = Parts(stored), Fp8("tensor", declared.get("hardware"))
        limit, activations = largest_code(scheme.hardware), declared.get("activations")
        dynamic = InputQuantization("tensor", limit * BACKOFF, "bfloat16")
        for module, codes in parts.codes([(E4M3, "weight")]):
            inputs = None if activations == "none" else dynamic
            if parts.has(module, _NAMES["input_scale"]) or activations == "static":
                inputs = static_inputs(parts.take_number(module, _NAMES["input_scale"]), limit)
            parts.put(codes, parts.decode(codes, scheme, _NAMES, inputs))
        for tensor in parts.tensors():
            if tensor.name.endswith((".scale_weight", ".scale_input")):
                raise inconsistent(stored, "is no scale of an FP8 weight", tensor)
        return parts.tensors()

    def store(self, weight: Tensor, group: Sequence[Tensor], scheme: Fp8) -> list[StoredTensor]:
        parts = scheme.encode(weight, group)
        for kind in parts.keys() - {"codes"}:
            name = f"{module_of(weight.name)}.{_NAMES[kind]}"
            parts[kind] = parts[kind]._replace(pieces=partial(_noting, name, parts[kind]))
        return store_parts(weight, parts, _NAMES)

    def declare(self, outline: Outline[Fp8]) -> Config:
        # transformers would take the codes for weights. It only warns of a `quant_method` that it
        # does not know, but refuses a config that has none.
        scheme = outline.scheme
        return {"layout": self.name, "activations": scheme.activations, **scheme.hardware_entry}

    def small_files(self, declared: Config) -> SmallFiles:
        return {"scales.safetensors": _all_scales}


def _noting(name: str, scale: EncodedPart, stream: Stream) -> Pieces:
    [piece] = scale.pieces(stream)
    stream.notes[name] = float(piece().item())
    return [piece]


@storable
def _all_scales(notes: Mapping[str, Any]) -> bytes:
    return small_safetensors({name: np.array(notes[name], BF16) for name in sorted(notes)})
