"""llama.cpp's library and quantizer, from conda-forge, and models as it quantizes them."""

import subprocess
import sys
from pathlib import Path

from benchmarks.checkpoints import smollm2
from benchmarks.processes import WORK
from scripts.install_servers import install
from tests.makers import packages


def llama_cpp() -> Path:
    """The folder with `bin` and `lib`."""
    folder = WORK / "llama.cpp"
    if not (folder / "bin/llama-quantize").exists():
        install(["llama.cpp 9222.* cpu*"], folder)
    return folder


def smollm2_gguf(quantization: str) -> Path:
    return gguf_of("smollm2", smollm2(), quantization)


def gguf_of(name: str, checkpoint: Path, quantization: str) -> Path:
    whole, quantized = (WORK / f"{name}-{kind}.gguf" for kind in ("BF16", quantization))
    if not whole.exists():
        convert = [
            sys.executable,
            packages.llama_cpp() / "convert_hf_to_gguf.py",
            checkpoint,
            "--outtype",
            "bf16",
        ]
        subprocess.run([*convert, "--outfile", whole], check=True, capture_output=True)
    if not quantized.exists():
        quantize = llama_cpp() / "bin/llama-quantize"
        subprocess.run([quantize, whole, quantized, quantization], check=True, capture_output=True)
    return quantized
