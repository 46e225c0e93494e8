"""The peak memory of compensated rounding, on blocks as wide as an 8B model's.

Run from the checkout: python -m benchmarks.rounding_memory [LAYERS ...]
"""

import argparse
import shutil

from benchmarks.checkpoints import llama_checkpoint
from benchmarks.processes import OUTPUT, conversion, run_measured
from benchmarks.rounding_texts import CALIBRATION_TOKENS, calibration_file
from benchmarks.table import against_target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", type=int, default=[1, 2], metavar="LAYERS")
    parser.add_argument("--tokens", type=int, default=CALIBRATION_TOKENS)
    options = parser.parse_args()
    text = f"--calibration-text-uri {calibration_file()} --calibration-tokens {options.tokens}"
    print("| Blocks | Tokens | Peak | Seconds |\n|--:|--:|---|--:|")
    for layers in options.layers:
        source = llama_checkpoint(layers, with_tokenizer=True, is_wide=True)
        shutil.rmtree(OUTPUT, ignore_errors=True)
        run = run_measured(conversion(source, f"--format int4 --rounding compensated {text}"))
        peak = run.peak_bytes / 2**30
        memory = against_target(f"{peak:.2f} GiB", "6 GiB", peak < 6)
        print(f"| {layers} | {options.tokens} | {memory} | {run.seconds:.0f} |", flush=True)
    shutil.rmtree(OUTPUT)


if __name__ == "__main__":
    main()
