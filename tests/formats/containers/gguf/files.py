"""GGUF files for tests, read and written with the `gguf` package."""

from dataclasses import dataclass, field

import gguf
import ml_dtypes
import numpy as np

from tests.shared import shared_path

Type = gguf.GGMLQuantizationType


def fixture(relative):
    return shared_path(f"fixtures/gguf/{relative}")


@dataclass
class Contents:
    """Tensors are pairs of a type and an array: of bytes, unless numpy has the type."""

    metadata: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)

    @classmethod
    def of(cls, relative):
        return cls.at(fixture(relative))

    @classmethod
    def at(cls, path):
        reader = gguf.GGUFReader(path)
        return cls(
            {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")},
            {t.name: (t.tensor_type, np.array(t.data)) for t in reader.tensors},
        )

    def values(self, name):
        kind, data = self.tensors[name]
        return gguf.dequantize(data, kind)

    def put(self, name, values, kind=Type.F32):
        values = np.asarray(values, np.float32, order="C")
        self.tensors[name] = (kind, gguf.quantize(values, kind))

    def save(self, path, alignment=None, **options):
        metadata = dict(self.metadata)
        writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "pig"), **options)
        if alignment:
            writer.add_custom_alignment(alignment)
        for key, value in metadata.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (kind, data) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def relabel(path, tensor, type_id, row_length=None):
    """Changes a tensor's type in the header, even to one that the `gguf` package lacks."""
    data = bytearray(path.read_bytes())
    axes = data.index(len(tensor).to_bytes(8, "little") + tensor.encode()) + 8 + len(tensor)
    place = axes + 4 + 8 * data[axes]
    data[place : place + 4] = type_id.to_bytes(4, "little")
    if row_length:
        data[axes + 4 : axes + 12] = row_length.to_bytes(8, "little")
    path.write_bytes(data)
    return path


def tiny_llama(width=64):
    """One layer of Q8_0, with no tokenizer. It needs no shared fixture."""
    keys = {
        "block_count": 1,
        "context_length": 64,
        "embedding_length": width,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    contents = Contents({"general.architecture": "llama"})
    contents.metadata |= {f"llama.{key}": value for key, value in keys.items()}
    random = np.random.default_rng(0)
    rows = dict.fromkeys(["attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down"], width)
    rows |= {"attn_k": width // 2, "attn_v": width // 2}
    for name, count in {"token_embd": 96, **{f"blk.0.{n}": r for n, r in rows.items()}}.items():
        contents.put(f"{name}.weight", random.normal(0, 0.1, (count, width)), Type.Q8_0)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        contents.put(f"{name}.weight", random.normal(1, 0.1, width).astype(ml_dtypes.bfloat16))
    return contents
