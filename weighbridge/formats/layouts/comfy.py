"""FP8 with a scale for each tensor, as ComfyUI stores it in single files, old and new."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.encoding import Encoding, InputQuantization, Limits, Tolerance
from weighbridge.checkpoint.refusals import inconsistent, unsupported
from weighbridge.checkpoint.views import View
from weighbridge.formats.layouts.layout import Layout
from weighbridge.formats.layouts.parts import Parts
from weighbridge.formats.schemes.fp8 import Fp8, static_inputs
from weighbridge.formats.schemes.fp8_rounding import FP8_TOLERANCE
from weighbridge.formats.schemes.scheme import number_reader
from weighbridge_kernels.dtypes import E4M3, F32, Array, DType
from weighbridge_kernels.fp8 import E4M3_MAX

_IN_HEADER = "_quantization_metadata"
_OLD_MARKER, _LAYER_SETTINGS = "scaled_fp8", "comfy_quant"
_SCALE, _INPUT_SCALE = "weight_scale scale_weight", "input_scale scale_input"
_MAX_SETTINGS_BYTES = 4096
_ENCODINGS = {
    E4M3: Encoding("fp8-tensor", FP8_TOLERANCE),
    # It has one bit less of mantissa, which costs 6 dB.
    np.dtype(ml_dtypes.float8_e5m2): Encoding(
        "fp8-e5m2", Tolerance(Limits(24, 22), Limits(18, 12), min_cosine=Limits(0.9, 0.8))
    ),
}


class Comfy(Layout):
    method = "comfy"
    markers = (_OLD_MARKER, f".{_LAYER_SETTINGS}")

    def read(self, stored: Checkpoint, declared: Config) -> Iterable[Tensor]:
        parts, layers = Parts(stored), declared.get("layers", {})
        markers = [t for name, t in stored.tensors.items() if name.endswith(_OLD_MARKER)]
        # A marker of two elements says that inputs are not rounded.
        is_exact = any(marker.cols == 2 for marker in markers)
        for name, codes in stored.tensors.items():
            module = name.rpartition(".")[0]
            settings = _layer_settings(parts, module, layers) if name.endswith(".weight") else {}
            if not str(kind := settings.get("format", "float8_e4m3fn")).startswith("float8_e"):
                raise unsupported(stored, f"holds {name} in ComfyUI's {str(kind)[:40]}")
            if codes.dtype in _ENCODINGS and codes not in markers:
                rounds = not is_exact and not settings.get("full_precision_matrix_mult")
                parts.put(codes, _decode(parts, codes, rounds))
        return (tensor for tensor in parts.tensors() if tensor not in markers)


def declared_in(metadata: Sequence[dict[str, Any]]) -> Config | None:
    """Returns what the files' headers say of their layers, if they are ComfyUI's."""
    if not (texts := [each[_IN_HEADER] for each in metadata if _IN_HEADER in each]):
        return None
    tables = (_parsed(text).get("layers") for text in texts)
    layers = {k: v for table in tables if isinstance(table, dict) for k, v in table.items()}
    return {"quant_method": Comfy.method, "layers": layers}


def _parsed(text: str | bytes) -> Config:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError, TypeError):
        return {}
    return document if isinstance(document, dict) else {}


def _layer_settings(parts: Parts, module: str, layers: Config) -> Config:
    if not parts.has(module, _LAYER_SETTINGS):
        return layers[module] if isinstance(layers.get(module), dict) else {}
    written = parts.take(module, _LAYER_SETTINGS)
    if written.stored_bytes > _MAX_SETTINGS_BYTES or not (
        found := _parsed(written.read().tobytes())
    ):
        raise inconsistent(parts.stored, "is no JSON object", written)
    return found


def _decode(parts: Parts, codes: Tensor, rounds_inputs: bool) -> Tensor:
    module, _, last = codes.name.rpartition(".")

    def take(names: str) -> Tensor | None:
        is_there = last == "weight" and any(parts.has(module, name) for name in names.split())
        return parts.take(module, names) if is_there else None

    scale, input_scale = take(_SCALE), take(_INPUT_SCALE)
    if scale is None or codes.dtype != E4M3 or len(codes.shape) != 2:
        return _Cast(codes, scale)
    inputs: InputQuantization | None = None
    if rounds_inputs and input_scale:
        inputs = static_inputs(number_reader(input_scale), E4M3_MAX)
    return Fp8("tensor").decode(codes.name, {"codes": codes, "scales": scale}, inputs)


class _Cast(View):
    """These codes have one scale or, as ComfyUI also takes them, none."""

    def __init__(self, codes: Tensor, scale: Tensor | None) -> None:
        super().__init__(codes, codes.shape, F32)
        self.encoding = _ENCODINGS[codes.dtype]
        self._read_scale = scale and number_reader(scale)

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        scale = np.float32(self._read_scale() if self._read_scale else 1)
        values: Array = self.whole.read(start, stop).astype(F32) * scale
        return values
