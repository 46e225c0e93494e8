"""What each format costs SmolLM2-135M-Instruct, and the verdict that it gets.

Run from the checkout: python -m benchmarks.quality, and then `make choosing` for the docs.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import weighbridge
from benchmarks.checkpoints import smollm2
from benchmarks.llama_cpp import smollm2_gguf
from weighbridge.contract.report import Report

_FP8 = {"format": "fp8"}
_NVFP4, _INT4 = {"format": "nvfp4"}, {"format": "int4"}
FIGURES = Path(__file__).with_suffix(".json")
TARGETS: dict[str, dict[str, Any]] = {
    "INT8, weights only": {"format": "int8", "activations": "none"},
    "INT8": {"format": "int8"},
    "FP8": _FP8,
    "FP8, weights only": _FP8 | {"activations": "none"},
    "FP8 in blocks": _FP8 | {"layout": "deepseek"},
    "FP8, static": _FP8 | {"granularity": "tensor", "activations": "static"},
    "FP8, static, with KV cache": _FP8 | {"layout": "modelopt", "kv_cache": True},
    "FP8 for Gaudi": _FP8 | {"layout": "scale-weight"},
    "NVFP4": _NVFP4,
    "NVFP4, ModelOpt's names": _NVFP4 | {"layout": "modelopt"},
    "NVFP4, inputs too": _NVFP4 | {"activations": "static"},
    "INT4": _INT4,
    "INT4, asymmetric": _INT4 | {"symmetric": False},
    "MXFP4": {"format": "mxfp4"},
}
_OTHERS = {
    "NVFP4, no scale search": _NVFP4 | {"scale_search": False},
    "INT4, no scale search": _INT4 | {"scale_search": False},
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


def figures_of(report: Report) -> dict[str, float]:
    found = report.generation
    figures = {
        "bytes": report.output_bytes,
        "kl": found.kl_mean,
        "kl_error": found.kl_standard_error,
        "perplexity_ratio": found.perplexity_ratio,
        "top1": found.top1_agreement,
    }
    return {name: round(value, 5) for name, value in figures.items()}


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

        def weigh(name: str, target: dict[str, Any], source: Path, **fields: str) -> Report:
            output = Path(scratch, name)
            report = weighbridge.convert(
                source, target, output, validation=_VALIDATION, **fields
            ).report
            print_row(name, report)
            return report

        figures = {
            name: figures_of(weigh(name, target, smollm2())) for name, target in TARGETS.items()
        }
        FIGURES.write_text(json.dumps(figures, indent=1) + "\n")
        for name, target in _OTHERS.items():
            weigh(name, target, smollm2())
        untied = with_own_head(Path(scratch, "untied"))
        weigh("FP8 for Gaudi, head included", TARGETS["FP8 for Gaudi"], untied)
        in_vllm = weigh("MXFP4 for vLLM", TARGETS["MXFP4"], smollm2(), runtime="vllm")
        rounded = in_vllm.model_copy(update={"generation": in_vllm.with_rounded_inputs})
        print_row("The same, with inputs rounded", rounded)
    for kind in ("Q8_0", "Q4_0"):
        print_row(
            f"GGUF {kind}",
            weighbridge.validate(smollm2_gguf(kind), smollm2(), validation=_VALIDATION),
        )


if __name__ == "__main__":
    main()
