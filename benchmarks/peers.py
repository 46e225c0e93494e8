"""Other people's tools, in a virtual environment of their own: their pins differ from ours."""

import subprocess
import sys
from pathlib import Path

from benchmarks.processes import WORK, Command

_REQUIREMENTS = (["torch==2.13.0"], ["llmcompressor==0.15.0", "torch==2.13.0"])
_MODEL_FREE_PTQ = """
import os, sys
from llmcompressor import model_free_ptq
source, output, scheme = sys.argv[1:]
ignore = ["lm_head", "model.embed_tokens"]
model_free_ptq(source, output, scheme, ignore=ignore, max_workers=os.cpu_count(), device="cpu")
"""


def peer_python() -> Path:
    folder = WORK / "peers"
    python, ready = folder / "bin/python", folder / "ready"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for requirements in _REQUIREMENTS:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        ready.touch()
    return python


def llm_compressor(source: Path, output: Path, scheme: str) -> Command:
    return [peer_python(), "-c", _MODEL_FREE_PTQ, source, output, scheme]
