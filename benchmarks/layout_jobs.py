"""A 3 GB checkpoint to block FP8 and to NVFP4, as whole processes, against llm-compressor.

Beside each time stand the SQNR of that output, and what the same tool does to SmolLM2's weights.
Run from the checkout: python -m benchmarks.layout_jobs
"""

import argparse
import json
import math
import shutil
import statistics
from pathlib import Path

import weighbridge
from benchmarks.checkpoints import llama_checkpoint, smollm2
from benchmarks.peers import llm_compressor
from benchmarks.processes import WEIGHBRIDGE, WORK, Command, Run, run_measured
from benchmarks.timing import processor_name

_PEER = "llm-compressor"
# Our target, and llm-compressor's scheme for the same format.
_FORMATS = {
    "block-fp8": ({"format": "fp8", "granularity": "block"}, "FP8_BLOCK"),
    "nvfp4": ({"format": "nvfp4"}, "NVFP4A16"),
}
_OUTPUT, _DECODED = WORK / "layout-output", WORK / "layout-decoded"


def command(tool: str, name: str, source: Path) -> Command:
    """Writes to an empty `_OUTPUT`. Our job also reads back and weighs all that it wrote."""
    shutil.rmtree(_OUTPUT, ignore_errors=True)
    target, scheme = _FORMATS[name]
    if tool == _PEER:
        return llm_compressor(source, _OUTPUT, scheme)
    job = {"source": str(source), "target": target, "destination": str(_OUTPUT)}
    job_file = WORK / "layout-job.json"
    job_file.write_text(json.dumps(job | {"validation": {"level": "weights"}}))
    return [WEIGHBRIDGE, "run", job_file]


def median_sqnr(source: Path) -> float:
    reference, figures = weighbridge.open_checkpoint(source).tensors, []
    for name, tensor in weighbridge.open_checkpoint(_OUTPUT).tensors.items():
        if tensor.encoding.quantized:
            signal, noise, _ = sum(
                tensor.row_errors(reference[name].read(*band), *band).sum(axis=0)
                for band in tensor.bands()
            )
            figures.append(10 * math.log10(signal / noise))
    return statistics.median(figures)


def weights_only_kl(source: Path) -> float | None:
    validation = {"level": "generation", "enforce": False, "prompts": []}
    target = {"format": "torch", "dtype": "float32"}
    shutil.rmtree(_DECODED, ignore_errors=True)
    result = weighbridge.convert(_OUTPUT, target, _DECODED, reference=source, validation=validation)
    shutil.rmtree(_DECODED)
    return result.report.generation.kl_mean if result.report.generation else None


def compare(name: str, large: Path, small: Path, rounds: int) -> None:
    runs: dict[str, list[Run]] = {_PEER: [], "weighbridge": []}
    sqnr = {}
    for _ in range(rounds):
        for tool, done in runs.items():
            done.append(run_measured(command(tool, name, large)))
            if tool not in sqnr:
                sqnr[tool] = median_sqnr(large)
    seconds = {tool: statistics.median(run.seconds for run in done) for tool, done in runs.items()}
    for tool, done in runs.items():
        run_measured(command(tool, name, small))
        print(
            f"| {name} | {tool} | {seconds[tool]:.1f} s | {seconds[_PEER] / seconds[tool]:.1f}x "
            f"| {max(run.peak_bytes for run in done) / 2**20:.0f} MiB | {sqnr[tool]:.2f} dB "
            f"| {median_sqnr(small):.2f} dB | {weights_only_kl(small):.4f} |",
            flush=True,
        )
    shutil.rmtree(_OUTPUT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--format", choices=list(_FORMATS), action="append")
    arguments = parser.parse_args()
    print(processor_name())
    print("| Format | Tool | Median | Speed | Peak memory | SQNR | SmolLM2 SQNR | SmolLM2 KL |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name in arguments.format or _FORMATS:
        compare(name, llama_checkpoint(), smollm2(), arguments.rounds)


if __name__ == "__main__":
    main()
