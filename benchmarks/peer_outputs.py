"""Our verdicts on llm-compressor's outputs, and our static scales against those of its `oneshot`.

Run from the checkout: python -m benchmarks.peer_outputs
"""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import weighbridge
from benchmarks.checkpoints import smollm2
from benchmarks.peers import peer_python
from weighbridge.runner.texts import WINDOW_TOKENS, calibration_text, make_windows

_PEER = """
import json, sys, torch
from datasets import Dataset
from llmcompressor import model_free_ptq, oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

jobs, (source, output, windows) = json.load(sys.stdin)
for job in jobs:
    model_free_ptq(*job[:3], ignore=job[3], device="cpu")
model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
# The default observer remembers the last batch only.
kv_cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "observer": "static_minmax"}
recipe = QuantizationModifier(scheme="FP8", ignore=["lm_head"], kv_cache_scheme=kv_cache)
data = Dataset.from_dict({"input_ids": windows, "attention_mask": [[1] * len(w) for w in windows]})
oneshot(model=model, dataset=data, recipe=recipe, num_calibration_samples=len(windows))
model.save_pretrained(output)
AutoTokenizer.from_pretrained(source).save_pretrained(output)
"""
_USUAL = ["lm_head", "model.embed_tokens"]
_TOKENS = 2 * WINDOW_TOKENS


def with_one_nan(folder: Path) -> Path:
    shutil.copytree(smollm2(), folder)
    tensors = load_file(smollm2() / "model.safetensors")
    tensors["model.layers.7.mlp.up_proj.weight"][3, 3] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    return folder


def compare_scales(theirs: Path, ours: Path) -> None:
    target = {"format": "fp8", "granularity": "tensor", "activations": "static", "kv_cache": True}
    fields = {"calibration": {"tokens": _TOKENS}, "validation": {"level": "none"}}
    weighbridge.convert(smollm2(), target, ours, **fields)
    their_scales, our_scales = (load_file(f / "model.safetensors") for f in (theirs, ours))
    for ending in ("input_scale", "k_scale", "v_scale"):
        names = [name for name in our_scales if name.endswith(f".{ending}")]
        gaps = torch.cat([(our_scales[n] / their_scales[n] - 1).abs() for n in names])
        print(f"{len(names)} of {ending}: median gap {gaps.median():.1e}, largest {gaps.max():.1e}")


def weigh_outputs(scratch: Path) -> None:
    gpt2 = snapshot_download(
        "openai-community/gpt2", allow_patterns=["config.json", "model.safetensors"]
    )
    not_matrices = ["wte", "wpe", "re:.*ln_.*"]
    cases = {
        "FP8_DYNAMIC": (smollm2(), smollm2(), "FP8_DYNAMIC", _USUAL),
        "NVFP4A16": (smollm2(), smollm2(), "NVFP4A16", _USUAL),
        "FP8_BLOCK, 576 columns": (smollm2(), smollm2(), "FP8_BLOCK", _USUAL),
        "Nothing ignored, tied embedding": (smollm2(), smollm2(), "FP8_DYNAMIC", []),
        "GPT-2": (gpt2, gpt2, "FP8_DYNAMIC", not_matrices),
        "One NaN in the source": (smollm2(), with_one_nan(scratch / "nan"), "FP8_DYNAMIC", _USUAL),
    }
    jobs = [(s, scratch / name, scheme, ignore) for name, (_, s, scheme, ignore) in cases.items()]
    tokenizer = AutoTokenizer.from_pretrained(smollm2())
    windows = make_windows(tokenizer, [calibration_text()], _TOKENS, WINDOW_TOKENS, "")
    static = (smollm2(), scratch / "oneshot", [window[:-1] for window in windows])
    orders = json.dumps([jobs, static], default=str)
    subprocess.run([peer_python(), "-c", _PEER], input=orders, text=True, check=True, stdout=2)

    print("| llm-compressor's output | Verdict | KL, or the first finding |\n|---|---|---|")
    references = {name: case[0] for name, case in cases.items()} | {"oneshot": smollm2()}
    for name, reference in references.items():
        report = weighbridge.validate(scratch / name, reference, validation={"prompts": []})
        found = report.generation
        reason = f"{found.kl_mean:.4f}" if found else report.findings[0].message
        print(f"| {name} | {report.verdict} | {reason} |", flush=True)
    compare_scales(scratch / "oneshot", scratch / "ours")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        weigh_outputs(Path(folder))
