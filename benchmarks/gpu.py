"""The GPU's figures: its quantize kernels, and whole jobs on a model of Llama 3 8B's shape.

Run from the checkout: python -m benchmarks.gpu. The jobs need 35 GB of disk.
"""

import argparse
import os
from importlib.metadata import version

from benchmarks.table import HEADER


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="runs every step at a tiny size in Triton's interpreter, and prints no figure",
    )
    options = parser.parse_args()
    if options.rehearse:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}

    # Triton reads those settings as it is imported.
    import torch

    from benchmarks import gpu_jobs, gpu_kernels
    from weighbridge_kernels.gpu.support import is_interpreting

    if options.rehearse:
        rows = gpu_kernels.measure(torch.device("cpu"), size=128, rounds=1)
        for work in dict.fromkeys(row.work for row in rows):
            print(f"Rehearsed: {work}")
        for work, _, _ in gpu_jobs.measure(gpu_jobs.TINY, rounds=1):
            print(f"Rehearsed: {work}")
        print("No GPU was used, so there are no figures.")
        return
    if is_interpreting() or not torch.cuda.is_available():
        parser.error("this needs a GPU, and TRITON_INTERPRET unset; or pass --rehearse")
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    print(f"{torch.cuda.get_device_name()}, {packages}.\n\n{HEADER}")
    for row in gpu_kernels.measure(torch.device("cuda"), size=16384, rounds=options.rounds):
        print(row)
    print("\n| Whole process, files cached | Time | Target |\n|---|--:|---|")
    for work, timing, limit in gpu_jobs.measure(gpu_jobs.LLAMA_8B, options.rounds):
        goal = limit and f"under {limit} s: {'met' if timing.median < limit else '**missed**'}"
        print(f"| {work} | {timing} | {goal or ''} |")


if __name__ == "__main__":
    main()
