"""Faults that conversion scripts make, applied in place to a quantized safetensors file."""

import json
from contextlib import contextmanager

import ml_dtypes
import numpy as np

from weighbridge.formats.containers.safetensors.header import DTYPES
from weighbridge_kernels.reference import fp4

E4M3 = ml_dtypes.float8_e4m3fn


class Stored:
    """Writable views of a file's tensors, which `repaired` puts back as they were."""

    def __init__(self, path):
        content = np.memmap(path, np.uint8, "r+")
        start = 8 + int(content[:8].view("<u8")[0])
        header = json.loads(content[8:start].tobytes())
        del header["__metadata__"]
        self._views = {
            name: content[start:][slice(*entry["data_offsets"])]
            .view(DTYPES[entry["dtype"]])
            .reshape(entry["shape"])
            for name, entry in header.items()
        }
        self._saved = {}

    def __getitem__(self, name):
        self._saved.setdefault(name, self._views[name].copy())
        return self._views[name]

    def parts(self, module):
        return [
            name.rpartition(".")[2] for name in self._views if name.rpartition(".")[0] == module
        ]

    def codes(self, module):
        packed = "weight_packed" in self.parts(module)
        return self[f"{module}.weight_packed" if packed else f"{module}.weight"]

    def scale(self, module):
        names = ("weight_global_scale", "weight_scale", "scale_weight")
        return self[f"{module}.{next(name for name in names if name in self.parts(module))}"]

    def is_fp4(self, module):
        return "weight_packed" in self.parts(module)

    @contextmanager
    def repaired(self):
        try:
            yield self
        finally:
            for name, values in self._saved.items():
                self._views[name][...] = values
            self._saved.clear()


def double_scale(stored, module):
    scale = stored.scale(module)
    scale[...] = scale / 2 if stored.is_fp4(module) else scale * 2


def invert_scale(stored, module):
    stored.scale(module)[...] = 1 / stored.scale(module)


def permute_heads(stored, module, head_size):
    for part in stored.parts(module):
        rows = stored[f"{module}.{part}"]
        if rows.ndim == 2:
            halves = rows.reshape(-1, 2, head_size // 2, rows.shape[1])
            rows[...] = halves.swapaxes(1, 2).reshape(rows.shape)


def zero_all(stored, module):
    stored.codes(module)[...] = 0


def zero_columns(stored, module):
    codes = stored.codes(module)
    codes[:, : codes.shape[1] // 8] = 0


def zero_row(stored, module):
    stored.codes(module)[11] = 0


def transpose(stored, module, weight):
    scale = stored.scale(module)
    if scale.ndim:
        scale[:, 0] = np.abs(weight).max(axis=0) / 448
    stored.codes(module)[...] = (weight.T / scale.astype(np.float32)).astype(E4M3)


def take_weights_of(stored, module, other):
    for part in stored.parts(module):
        stored[f"{module}.{part}"][...] = stored[f"{other}.{part}"]


def one_nan(stored, module):
    holder = stored[f"{module}.weight_scale"] if stored.is_fp4(module) else stored.codes(module)
    holder.view(np.uint8)[5, 1] = 0x7F


def requantize(stored, module, weight, global_scale):
    codes, scales = fp4.quantize_nvfp4(weight, global_scale, False)
    stored.codes(module)[...], stored[f"{module}.weight_scale"][...] = codes, scales
    stored.scale(module)[...] = 1 / global_scale


def saturate(stored, module, weight):
    limit = np.abs(weight).max() / 8
    if stored.is_fp4(module):
        requantize(stored, module, weight.clip(-limit, limit), 1 / stored.scale(module).item())
    else:
        codes = weight.clip(-limit, limit) / stored.scale(module).astype(np.float32)
        stored.codes(module)[...] = codes.clip(-448, 448).astype(E4M3)
