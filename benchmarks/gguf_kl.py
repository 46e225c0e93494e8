"""Our KL for SmolLM2's GGUF files beside that of `llama-perplexity --kl-divergence`.

Run from the checkout: python -m benchmarks.gguf_kl
"""

import re
import subprocess
from pathlib import Path

import weighbridge
from benchmarks.checkpoints import smollm2
from benchmarks.llama_cpp import llama_cpp, smollm2_gguf
from benchmarks.processes import WORK
from weighbridge.runner.texts import evaluation_text

_TEXT, _LOGITS = WORK / "text.txt", WORK / "reference-logits.bin"
_WINDOWS = 8


def llama_perplexity(model: Path, *options: str) -> str:
    command = [llama_cpp() / "bin/llama-perplexity", "-m", model, "-f", _TEXT, "-c", "512"]
    # Its threads spin while they wait, which is ruinous on a busy machine.
    command += ["-t", "1", "--chunks", str(_WINDOWS), "--kl-divergence-base", _LOGITS, *options]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def main() -> None:
    _TEXT.write_text(evaluation_text())
    llama_perplexity(smollm2_gguf("BF16"))
    validation = {"tokens": 512 * _WINDOWS, "prompts": []}
    print("| | Weighbridge | Verdict | llama-perplexity |\n|---|--:|---|--:|")
    for quantization in ("Q8_0", "Q4_K_M"):
        model = smollm2_gguf(quantization)
        report = weighbridge.validate(model, smollm2(), validation=validation)
        output = llama_perplexity(model, "--kl-divergence")
        theirs = re.search(r"Mean\s+KLD:\s+(\S+) ±\s+(\S+)", output)
        ours = f"{report.generation.kl_mean:.4f} ± {report.generation.kl_standard_error:.4f}"
        mean, error = map(float, theirs.groups())
        print(
            f"| {quantization} | {ours} | {report.verdict} | {mean:.4f} ± {error:.4f} |", flush=True
        )
    _LOGITS.unlink()


if __name__ == "__main__":
    main()
