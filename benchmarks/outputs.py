"""Checks a timed job's output with code that is not Weighbridge's."""

import hashlib
import json
import math
from pathlib import Path

import gguf
import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from safetensors import safe_open

_SAMPLE = "model.layers.0.mlp.down_proj.weight"
_SAMPLE_IN_GGUF = "blk.0.ffn_down.weight"


def check_published(output: Path) -> None:
    """Our own verdict covers every tensor. The checks below take one."""
    manifest = json.loads((output / "weighbridge-manifest.json").read_text())
    _require(manifest["verdict"] in ("pass", "warn"), f"the verdict is {manifest['verdict']}")
    for file in manifest["files"]:
        with (output / file["name"]).open("rb") as stored:
            digest = hashlib.file_digest(stored, "sha256").hexdigest()
        _require(digest == file["sha256"], f"{file['name']} differs from the manifest")


def check_fp8(source: Path, output: Path) -> None:
    codes, scales = _load(output, _SAMPLE), _load(output, f"{_SAMPLE}_scale")
    _require_sqnr(source, _scaled(codes, scales.reshape(len(scales), -1)), 31)


def check_nvfp4(source: Path, output: Path) -> None:
    packed = _load(output, f"{_SAMPLE}_packed")
    codes = unpack_fp4_from_uint8(packed, len(packed), packed.shape[1] * 2)
    scales = _load(output, f"{_SAMPLE}_scale").float() / _load(output, f"{_SAMPLE}_global_scale")
    _require_sqnr(source, _scaled(codes, scales), 20)


def check_int4(source: Path, output: Path) -> None:
    shape = torch.Size(_load(output, f"{_SAMPLE}_shape").tolist())
    codes = unpack_from_int32(_load(output, f"{_SAMPLE}_packed"), 4, shape)
    _require_sqnr(source, _scaled(codes, _load(output, f"{_SAMPLE}_scale")), 18)


def check_int8(source: Path, output: Path) -> None:
    _require_sqnr(source, _scaled(_load(output, _SAMPLE), _load(output, f"{_SAMPLE}_scale")), 38)


def check_amx(source: Path, output: Path) -> None:
    expected = amx_packed(_load(source, _SAMPLE))
    _require(torch.equal(_load(output, _SAMPLE), expected), f"{_SAMPLE} is packed wrongly")


def check_decoded(source: Path, output: Path) -> None:
    stored = next(t for t in gguf.GGUFReader(source).tensors if t.name == _SAMPLE_IN_GGUF)
    expected = torch.from_numpy(gguf.dequantize(stored.data, stored.tensor_type)).bfloat16()
    _require(torch.equal(_load(output, _SAMPLE), expected), f"{_SAMPLE} is decoded wrongly")


def amx_packed(weight: torch.Tensor) -> torch.Tensor:
    rows, cols = weight.shape
    return weight.view(rows // 32, 32, cols // 2, 2).permute(0, 2, 1, 3).reshape(rows, cols)


def _load(folder: Path, name: str) -> torch.Tensor:
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            if name in file.keys():  # noqa: SIM118
                return file.get_tensor(name)
    raise AssertionError(f"{folder} lacks {name}")


def _scaled(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    blocks = codes.float().view(len(scales), len(codes) // len(scales), scales.shape[1], -1)
    return (blocks * scales.float()[:, None, :, None]).view_as(codes)


def _require_sqnr(source: Path, decoded: torch.Tensor, least: float) -> None:
    original = _load(source, _SAMPLE).float()
    sqnr = 20 * math.log10(original.norm() / (original - decoded).norm())
    _require(sqnr >= least, f"{_SAMPLE} has {sqnr:.1f} dB")


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise AssertionError(problem)
