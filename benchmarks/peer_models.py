"""Our verdicts on the healthy checkpoints that llm-compressor makes of each kind of model.

Run from the checkout: python -m benchmarks.peer_models [NAME ...]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

import weighbridge
from benchmarks.peers import peer_python
from tests.mutations.families import FAMILIES, write_family

# This is how its own examples quantize and save a model.
_ONESHOT = """
import shutil, sys, transformers
from pathlib import Path
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
source, output, auto_class, scheme = sys.argv[1:]
model = getattr(transformers, auto_class).from_pretrained(source, dtype="auto")
ignore = ["re:.*lm_head", "re:.*(vision|visual|connector|projector).*", "re:.*(gate|router.*)$"]
oneshot(model=model, recipe=QuantizationModifier(targets="Linear", scheme=scheme, ignore=ignore))
model.save_pretrained(output)
transformers.AutoTokenizer.from_pretrained(source).save_pretrained(output)
for file in Path(source).glob("*processor_config.json"):  # Its processors need torchvision.
    shutil.copyfile(file, Path(output, file.name))
"""
_TEXT, _VISION = "AutoModelForCausalLM", "AutoModelForImageTextToText"
_MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": _TEXT,
    "ibm-granite/granite-3.1-1b-a400m-instruct": _TEXT,
    "HuggingFaceTB/SmolVLM-256M-Instruct": _VISION,
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct": _VISION,
    # These are tiny, with random weights.
    **dict.fromkeys(("qwen3_moe", "mixtral"), _TEXT),
    **dict.fromkeys(("qwen2_5_vl", "gemma3", "llava", "mistral3"), _VISION),
}


def verdict_on(name, scratch):
    if name in FAMILIES:
        source = write_family(scratch / "source", name)
    else:
        patterns = ["*.json", "*.safetensors", "*.txt"]
        source = snapshot_download(name, allow_patterns=patterns, ignore_patterns=["onnx/*"])
    output = scratch / "output"
    command = [peer_python(), "-c", _ONESHOT, source, output, _MODELS[name], "FP8_DYNAMIC"]
    if subprocess.run(command, stdout=2).returncode:
        return "llm-compressor fails | |"
    report = weighbridge.validate(output, source, validation={"prompts": []})
    kl = f"{report.generation.kl_mean:.4f}" if report.generation else ""
    findings = [f"`{f.code}`: {f.message}" for f in report.findings if f.severity != "info"]
    return f"{report.verdict} | {kl} | {' '.join(findings[:4])}"


if __name__ == "__main__":
    print("| Model | Verdict | KL | Findings |\n|---|---|--:|---|")
    for name in sys.argv[1:] or _MODELS:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {name} | {verdict_on(name, Path(folder))} |", flush=True)
