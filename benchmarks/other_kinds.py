"""The cosine between outputs for healthy and damaged real models, on which its gates are fitted.

Run from the checkout: python -m benchmarks.other_kinds [MODEL ...]
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

import weighbridge

_FILES = ["*.json", "*.safetensors", "*.txt", "*.model"]
_VALIDATION = {"prompts": [], "enforce": False}
_TARGETS = {
    "bfloat16": {"format": "torch", "dtype": "bfloat16"},
    "FP8": {"format": "fp8"},
    "NVFP4": {"format": "nvfp4"},
    "MXFP4": {"format": "mxfp4"},
}
# For each model, damage that no weight shows: a file, the path of a setting, and its new value.
_MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": [
        ("config.json", "hidden_act", "relu"),
        ("config.json", "num_attention_heads", 6),
        ("1_Pooling/config.json", "pooling_mode", "cls"),
    ],
    "intfloat/e5-small-v2": [
        ("config.json", "num_attention_heads", 6),
        ("1_Pooling/config.json", "pooling_mode", "cls"),
    ],
    "cross-encoder/ms-marco-MiniLM-L6-v2": [("config.json", "num_attention_heads", 6)],
    "facebook/dinov2-small": [("preprocessor_config.json", "do_normalize", False)],
    "facebook/wav2vec2-base-960h": [("config.json", "hidden_act", "relu")],
    "openai/whisper-tiny": [
        ("config.json", "activation_function", "relu"),
        ("config.json", "encoder_attention_heads", 3),
    ],
    "google/flan-t5-small": [("config.json", "relative_attention_max_distance", 32)],
    "HuggingFaceTB/SmolVLM-256M-Instruct": [
        ("config.json", "vision_config.num_attention_heads", 6),
        ("preprocessor_config.json", "do_normalize", False),
    ],
    "google/ddpm-cifar10-32": [
        ("config.json", "flip_sin_to_cos", True),
        ("config.json", "norm_num_groups", 16),
    ],
}


def summary(report):
    figures = {gate.name: gate.value for gate in report.gates}
    kl = f", KL {figures['max_kl_mean']:.3f}" if figures.get("max_kl_mean") else ""
    reasons = [f.code for f in report.findings if f.severity == report.verdict]
    return f"{figures['min_cosine']:.4f}{kl}: {' '.join([report.verdict, *sorted(set(reasons))])}"


def damage(folder, name, path, value):
    document = part = json.loads((folder / name).read_text())
    *parents, key = path.split(".")
    for parent in parents:
        part = part[parent]
    part[key] = value
    (folder / name).write_text(json.dumps(document))


def measure(model, scratch):
    source = Path(
        snapshot_download(model, allow_patterns=_FILES, ignore_patterns=["onnx/*", "openvino/*"])
    )
    for name, target in _TARGETS.items():
        try:
            result = weighbridge.convert(source, target, scratch / name, validation=_VALIDATION)
            yield name, summary(result.report)
        except weighbridge.WeighbridgeError as error:
            yield name, f"not converted: {error.code}"
    for name, path, value in _MODELS[model]:
        damaged = shutil.copytree(source, scratch / path)
        damage(damaged, name, path, value)
        report = weighbridge.validate(damaged, source, validation=_VALIDATION)
        yield f"`{path}` set to {value}", summary(report)


if __name__ == "__main__":
    print("| Model | Candidate | Lowest cosine, and verdict |\n|---|---|---|")
    for model in sys.argv[1:] or _MODELS:
        with tempfile.TemporaryDirectory() as folder:
            for candidate, result in measure(model, Path(folder)):
                print(f"| {model} | {candidate} | {result} |", flush=True)
