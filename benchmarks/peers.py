"""Other people's tools. llm-compressor gets a virtual environment: its pins differ from ours."""

import subprocess
import sys
from pathlib import Path

from benchmarks.processes import WORK, Command

LLM_COMPRESSOR_VERSION = "0.15.0"
AUTO_ROUND_VERSION = "0.16.1"
PEFT_VERSION = "0.22.0"
_TOOLS = [
    f"llmcompressor=={LLM_COMPRESSOR_VERSION}",
    f"auto-round=={AUTO_ROUND_VERSION}",
    f"peft=={PEFT_VERSION}",
]
_REQUIREMENTS = (["torch==2.13.0"], [*_TOOLS, "torch==2.13.0"])
# On two cores, one worker with all of torch's threads beat two and three workers by 12% or more.
_MODEL_FREE_PTQ = """
import sys
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import model_free_ptq
source, output, scheme, group_size = sys.argv[1:]
if group_size:
    scheme = preset_name_to_scheme(scheme, ["Linear"])
    scheme.weights.group_size = int(group_size)
ignore = ["lm_head", "model.embed_tokens"]
model_free_ptq(source, output, scheme, ignore=ignore, max_workers=1, device="cpu")
"""
# One process does both steps, so that torch and transformers are imported once.
_MERGE_AND_QUANTIZE = """
import sys, torch
from llmcompressor import model_free_ptq
from peft import PeftModel
from transformers import AutoModelForCausalLM
source, adapter, merged, output = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(merged)
del model
ignore = ["lm_head", "model.embed_tokens"]
model_free_ptq(merged, output, "FP8_DYNAMIC", ignore=ignore, max_workers=1, device="cpu")
"""
# `save_pretrained` refuses a model that came from a GGUF. Unlike our job, this makes no tokenizer.
_LOAD_AND_SAVE = """
import sys, torch
from safetensors.torch import save_model
from transformers import AutoModelForCausalLM
folder, name, output = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(folder, gguf_file=name, dtype=torch.bfloat16)
model.config.save_pretrained(output)
save_model(model, f"{output}/model.safetensors")
"""


def peer_python() -> Path:
    folder = WORK / "peers"
    python, ready = folder / "bin/python", folder / "ready"
    if not ready.exists() or ready.read_text() != " ".join(_TOOLS):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for requirements in _REQUIREMENTS:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        ready.write_text(" ".join(_TOOLS))
    return python


def llm_compressor(
    source: Path, output: Path, scheme: str, group_size: int | None = None
) -> Command:
    return [peer_python(), "-c", _MODEL_FREE_PTQ, source, output, scheme, str(group_size or "")]


def peft_and_llm_compressor(source: Path, adapter: Path, merged: Path, output: Path) -> Command:
    return [peer_python(), "-c", _MERGE_AND_QUANTIZE, source, adapter, merged, output]


def transformers_gguf(source: Path, output: Path) -> Command:
    return [sys.executable, "-c", _LOAD_AND_SAVE, source.parent, source.name, output]
