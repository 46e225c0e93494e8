"""What our rounding costs SmolLM2's weights, beside what llm-compressor's does.

Run from the checkout: python -m benchmarks.peer_rounding
"""

import math
import shutil
import statistics
from pathlib import Path

import weighbridge
from benchmarks.checkpoints import smollm2
from benchmarks.peers import llm_compressor
from benchmarks.processes import OUTPUT, WORK, conversion, run_measured

# Our options, and llm-compressor's scheme for the same format.
_FORMATS = {
    "FP8 in blocks": ("--format fp8 --granularity block", "FP8_BLOCK"),
    "NVFP4": ("--format nvfp4", "NVFP4A16"),
    "INT4 in groups of 64": ("--format int4", "W4A16"),
}
_GROUP_SIZES = {"W4A16": 64}  # Its 128 does not divide the hidden size, 576.
_DECODED = WORK / "decoded"


def median_sqnr(source: Path) -> float:
    reference, figures = weighbridge.open_checkpoint(source).tensors, []
    for name, tensor in weighbridge.open_checkpoint(OUTPUT).tensors.items():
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
    result = weighbridge.convert(OUTPUT, target, _DECODED, reference=source, validation=validation)
    shutil.rmtree(_DECODED)
    return result.report.generation.kl_mean if result.report.generation else None


def main() -> None:
    source = smollm2()
    print("| Format | Tool | Median SQNR | KL, weights only |\n|---|---|--:|--:|")
    for name, (options, scheme) in _FORMATS.items():
        commands = {
            "Weighbridge": conversion(source, options),
            "llm-compressor": llm_compressor(source, OUTPUT, scheme, _GROUP_SIZES.get(scheme)),
        }
        for tool, command in commands.items():
            shutil.rmtree(OUTPUT, ignore_errors=True)
            run_measured(command)
            sqnr, kl = median_sqnr(source), weights_only_kl(source)
            print(f"| {name} | {tool} | {sqnr:.2f} dB | {kl:.4f} |", flush=True)
    shutil.rmtree(OUTPUT)


if __name__ == "__main__":
    main()
