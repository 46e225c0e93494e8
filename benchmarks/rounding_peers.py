"""The commands with which llm-compressor and AutoRound round a model on calibration tokens."""

import json
from pathlib import Path

from benchmarks.peers import peer_python
from benchmarks.processes import Command
from benchmarks.rounding_texts import CALIBRATION_TOKENS, calibration_file, windows_of

GROUP_SIZE = 64  # The usual 128 does not divide SmolLM2's hidden sizes.
AUTO_ROUND_SETTINGS = {"iters": 100, "batch_size": 2}

_PROLOGUE = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
source, output, windows, options = sys.argv[1:]
windows, options = json.load(open(windows)), json.loads(options)
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(source)
model = AutoModelForCausalLM.from_pretrained(source)
if model.dtype == torch.float16:  # A CPU is slow at it, and bfloat16 would cost the peer quality.
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
"""
_LLM_COMPRESSOR = """
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.qad import QADModifier
torch.Tensor.pin_memory = lambda tensor: tensor  # Pinning fails where there is no GPU.
scheme = preset_name_to_scheme(options["scheme"], ["Linear"])
for name, value in options["weights"].items():
    setattr(scheme.weights, name, value)
recipe = [GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head", "embed_out"])]
if options["distills"]:
    recipe.append(QADModifier(reobserve_weights=False))
rows = {"input_ids": windows, "attention_mask": [[1] * len(window) for window in windows]}
data = {"dataset": Dataset.from_dict(rows), "num_calibration_samples": len(windows)}
oneshot(model=model, recipe=recipe, pipeline="sequential", **data)
model.save_pretrained(output)
# It lists GPT-NeoX's head under the stored name alone, which transformers does not match.
config = json.load(open(f"{output}/config.json"))
config["quantization_config"]["ignore"].append("lm_head")
json.dump(config, open(f"{output}/config.json", "w"))
"""
# The format `fake` holds the decoded weights, which transformers loads without AutoRound.
_AUTO_ROUND = """
from auto_round import AutoRound
data = [torch.tensor([window]) for window in windows]
sizes = {"nsamples": len(windows), "seqlen": len(windows[0])}
rounder = AutoRound(model, tokenizer, dataset=data, device_map="cpu", **sizes, **options)
rounder.quantize()[0].save_pretrained(output)
"""

LLM_COMPRESSOR_RECIPES = ("GPTQ", "GPTQ with imatrix", "GPTQ with imatrix and distillation")
_SCHEMES = {"int4": ("W4A16", "imatrix_mse"), "nvfp4": ("NVFP4A16", "nvfp4_expanded_imatrix")}


def llm_compressor(source: Path, output: Path, format: str, recipe: str) -> Command:
    scheme, observer = _SCHEMES[format]
    weights = {"group_size": GROUP_SIZE} if format == "int4" else {}
    weights |= {"observer": observer} if "imatrix" in recipe else {}
    options = {"scheme": scheme, "weights": weights, "distills": "distillation" in recipe}
    return _command(_LLM_COMPRESSOR, source, output, options)


def auto_round(source: Path, output: Path) -> Command:
    options = {"scheme": "W4A16", "group_size": GROUP_SIZE, **AUTO_ROUND_SETTINGS}
    return _command(_AUTO_ROUND, source, output, options)


def _command(script: str, source: Path, output: Path, options: dict) -> Command:
    windows = windows_of(source, calibration_file().read_text("utf-8"), CALIBRATION_TOKENS)
    assert sum(map(len, windows)) == CALIBRATION_TOKENS
    path = output.with_name("windows.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(windows))
    return [peer_python(), "-c", _PROLOGUE + script, source, output, path, json.dumps(options)]
