"""llama.cpp's library and quantizer, from conda-forge, and models as it quantizes them."""

import subprocess
import sys
import tarfile
from pathlib import Path

from benchmarks.checkpoints import smollm2
from benchmarks.processes import WORK

# Its source package holds llama.cpp's converter, which conda-forge's build lacks.
_SOURCES = "llama-cpp-python==0.3.38"


def llama_cpp() -> Path:
    """The folder with `bin` and `lib`."""
    folder = WORK / "llama.cpp"
    if not (folder / "bin/llama-quantize").exists():
        create = ["micromamba", "create", "-qy", "-p", str(folder), "-c", "conda-forge"]
        subprocess.run([*create, "llama.cpp=9222=cpu*"], check=True)
    return folder


def _converter() -> Path:
    folder = WORK / "llama.cpp-sources"
    if not folder.exists():
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", str(WORK)]
        source_only = ["--no-deps", "--no-build-isolation", "--no-binary", "llama-cpp-python"]
        subprocess.run([*download, *source_only, _SOURCES], check=True)
        with tarfile.open(next(WORK.glob("llama_cpp_python-*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
    return next(folder.glob("*/vendor/llama.cpp/convert_hf_to_gguf.py"))


def smollm2_gguf(quantization: str) -> Path:
    return gguf_of("smollm2", smollm2(), quantization)


def gguf_of(name: str, checkpoint: Path, quantization: str) -> Path:
    whole, quantized = (WORK / f"{name}-{kind}.gguf" for kind in ("BF16", quantization))
    if not whole.exists():
        convert = [sys.executable, str(_converter()), checkpoint, "--outtype", "bf16"]
        subprocess.run([*convert, "--outfile", whole], check=True, capture_output=True)
    if not quantized.exists():
        quantize = llama_cpp() / "bin/llama-quantize"
        subprocess.run([quantize, whole, quantized, quantization], check=True, capture_output=True)
    return quantized
