"""What each format costs SmolLM2-135M-Instruct, and the verdict that it gets.

Run from the checkout: python -m benchmarks.quality
"""

import tempfile
from pathlib import Path
from typing import Any

import weighbridge
from benchmarks.checkpoints import smollm2
from benchmarks.llama_cpp import smollm2_gguf
from weighbridge.contract.report import Report

_FP8 = {"format": "fp8"}
_TARGETS: dict[str, dict[str, Any]] = {
    "FP8 per channel": _FP8,
    "FP8 `scale-weight`": _FP8 | {"layout": "scale-weight"},
    "FP8 in blocks, `deepseek`": _FP8 | {"layout": "deepseek"},
    "FP8, static inputs and KV cache": _FP8 | {"activations": "static", "kv_cache": True},
    "NVFP4": {"format": "nvfp4"},
    "NVFP4, no scale search": {"format": "nvfp4", "scale_search": False},
    "NVFP4, inputs too": {"format": "nvfp4", "activations": "static"},
    "MXFP4": {"format": "mxfp4"},
    "INT4": {"format": "int4"},
    "INT4, no scale search": {"format": "int4", "scale_search": False},
    "INT4, asymmetric": {"format": "int4", "symmetric": False},
    "INT8, W8A8": {"format": "int8"},
    "INT8, W8A16": {"format": "int8", "activations": "none"},
}
_VALIDATION = {"prompts": [], "enforce": False}


def print_row(name: str, report: Report) -> None:
    found = report.generation
    if found is None:
        raise RuntimeError(f"{name} did not run: {report.findings}")
    worst = min(tensor.sqnr_db for tensor in report.tensors if tensor.sqnr_db is not None)
    doubts = ", ".join(sorted({f.code for f in report.findings if f.severity != "info"}))
    print(
        f"| {name} | {worst:.1f} dB | {found.kl_mean:.4f} ± {found.kl_standard_error:.4f} "
        f"| {found.perplexity_ratio:.3f} | {found.top1_agreement:.1%} "
        f"| {report.verdict}{doubts and f' ({doubts})'} |",
        flush=True,
    )


def with_own_head(folder: Path) -> Path:
    """SmolLM2's head is its embedding. Untied, it can be quantized."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(smollm2())
    model.config.tie_word_embeddings = False
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.save_pretrained(folder, state_dict=state)
    AutoTokenizer.from_pretrained(smollm2()).save_pretrained(folder)
    return folder


def main() -> None:
    print("| | Worst SQNR | KL | Perplexity ratio | Top-1 | Verdict |\n|---|--:|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as scratch:
        jobs = [(name, smollm2(), target) for name, target in _TARGETS.items()]
        untied = with_own_head(Path(scratch, "untied"))
        jobs.insert(2, ("The same, head included", untied, _FP8 | {"layout": "scale-weight"}))
        for name, source, target in jobs:
            result = weighbridge.convert(
                source, target, Path(scratch, name), validation=_VALIDATION
            )
            print_row(name, result.report)
    for kind in ("Q8_0", "Q4_0"):
        print_row(
            f"GGUF {kind}",
            weighbridge.validate(smollm2_gguf(kind), smollm2(), validation=_VALIDATION),
        )


if __name__ == "__main__":
    main()
